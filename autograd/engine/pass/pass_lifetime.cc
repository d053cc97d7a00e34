// How a pass begins, fails and ends.

#include <algorithm>
#include <utility>

#include "tandem/autograd/engine/pass/local_pass.h"
#include "tandem/core/status.h"

namespace tandem::autograd::engine {
namespace {

thread_local LocalPass* current_pass = nullptr;

}  // namespace

// Marks, while in scope, a thread that runs a pass's nodes or callbacks.
class LocalPass::Frame {
 public:
  explicit Frame(LocalPass* pass) : outer_(std::exchange(current_pass, pass)) {}
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() { current_pass = outer_; }

 private:
  LocalPass* const outer_;
};

absl::StatusOr<std::shared_ptr<Pass>> Pass::Create(std::vector<Root> roots,
                                                   Options options) {
  auto pass = std::make_shared<LocalPass>(std::move(roots), std::move(options));
  TANDEM_RETURN_IF_ERROR(CatchExceptions([&] { return pass->Prepare(); }));
  return pass;
}

absl::StatusOr<Gradients> RunBackward(std::vector<Root> roots,
                                      Options options) {
  TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<Pass> pass,
                          Pass::Create(std::move(roots), std::move(options)));
  return pass->Run();
}

LocalPass::LocalPass(std::vector<Root> roots, Options options)
    : roots_(std::move(roots)), options_(std::move(options)) {
  options_.keep_graph |= options_.create_graph;
}

absl::Status LocalPass::Prepare() {
  Edges edges;
  for (const Root& root : roots_) edges.push_back(root.edge);
  TANDEM_RETURN_IF_ERROR(plan_.Build(edges, std::exchange(options_.inputs, {}),
                                     options_.run_inputs));
  slots_.resize(plan_.num_slots());
  return absl::OkStatus();
}

absl::StatusOr<Gradients> LocalPass::Run() {
  TANDEM_RETURN_IF_ERROR(Claim());
  const Future<Gradients> future = promise_.future();
  const auto run = [&] {
    Begin(caller_);
    while (!future.IsReady()) caller_.RunNext();
  };
  if (current_pass == nullptr) {
    run();
    return future.Wait();
  }
  outermost_ = &current_pass->outermost();
  if (const absl::Status called = CallWithEnoughStack(run); !called.ok()) {
    Fail(called);
    run();
  }
  return future.Wait();
}

Future<Gradients> LocalPass::Start(Executor* executor) {
  if (const absl::Status claimed = Claim(); !claimed.ok()) {
    return Future<Gradients>(claimed);
  }
  const Future<Gradients> future = promise_.future();
  executor_is_foreign_ = executor != nullptr;
  Begin(executor != nullptr ? *executor : own_thread_.emplace(1));
  return future;
}

absl::Status LocalPass::Claim() {
  {
    const MutexLock lock(mutex_);
    if (phase_ != Phase::kPrepared) {
      return FailedPrecondition("this pass has been started before");
    }
    phase_ = Phase::kRunning;
    workers_ = 1;  // For Begin.
    self_ = shared_from_this();
  }
  lanes_.emplace_back();
  // The thread of a node may be the very worker that this pass would wait for.
  if (current_pass != nullptr) return absl::OkStatus();
  for (const Stream& stream : plan_.streams()) {
    is_solitary_ = false;
    if (std::ranges::find(lanes_, stream.device(), &Lane::device) ==
        lanes_.end()) {
      lanes_.push_back({stream.device()});
    }
  }
  return absl::OkStatus();
}

void LocalPass::Begin(Executor& executor) {
  executor_ = &executor;
  absl::Status status;
  {
    const Frame frame(this);
    for (const uint32_t leaf : plan_.leaves()) {
      Node& node = *plan_.tasks()[leaf].node;
      status.Update(CatchExceptions([&] { return node.Expect(*this); }));
    }
    if (status.ok() && !has_failed_) {
      status = CatchExceptions([&] { return DeliverRoots(); });
    }
  }
  Leave(status);
}

void LocalPass::Fail(absl::Status error) {
  if (error.ok()) error = InvalidArgument("Pass::Fail was given no error");
  if (const MutexLock lock(mutex_); phase_ == Phase::kPrepared) {
    status_.Update(error);
    has_failed_ = true;
    return;
  }
  Work([&] { return error; });
}

void LocalPass::AddFinalCallback(FinalCallback callback) {
  absl::Status status;
  {
    const MutexLock lock(mutex_);
    if (phase_ != Phase::kEnded) {
      return final_callbacks_.push_back(std::move(callback));
    }
    status = status_;
  }
  CatchExceptions([&] { return callback(status); }).IgnoreError();
}

void LocalPass::Work(absl::FunctionRef<absl::Status()> work) {
  {
    const MutexLock lock(mutex_);
    if (phase_ != Phase::kRunning || !status_.ok()) return;
    ++workers_;
  }
  absl::Status outcome;
  {
    const Frame frame(this);
    outcome = CatchExceptions(work);
  }
  Leave(outcome);
}

void LocalPass::Leave(const absl::Status& outcome) {
  std::shared_ptr<LocalPass> self;
  {
    const MutexLock lock(mutex_);
    status_.Update(outcome);
    if (!status_.ok()) has_failed_ = true;
    if (--workers_ > 0 || !(has_failed_ || is_complete_)) return;
    phase_ = Phase::kFinishing;
    self = std::move(self_);
  }
  // An error must not wait behind other work in the user's executor.
  if (has_failed_ && executor_is_foreign_) return Finish();
  executor_->Execute([self] { self->Finish(); });
}

void LocalPass::Finish() {
  Gradients captured;
  for (const uint32_t slot : plan_.captures()) {
    captured.push_back(slot == Plan::kNone ? nullptr : slots_[slot]);
  }
  slots_ = {};
  lanes_ = {};

  absl::Status status;
  // One at a time, since a callback may add another.
  for (size_t next = 0; true; ++next) {
    FinalCallback callback;
    {
      const MutexLock lock(mutex_);
      status_.Update(status);
      status = status_;
      if (next == final_callbacks_.size()) {
        phase_ = Phase::kEnded;
        break;
      }
      callback = std::move(final_callbacks_[next]);
    }
    const Frame frame(this);
    status = CatchExceptions([&] { return callback(status); });
  }

  plan_ = {};
  roots_ = {};
  if (!status.ok()) return promise_.Set(status);
  promise_.Set(std::move(captured));
}

}  // namespace tandem::autograd::engine
