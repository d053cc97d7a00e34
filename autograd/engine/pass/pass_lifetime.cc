// How a pass is created, starts, fails and ends. With pass_tasks.cc this
// implements LocalPass (local_pass.h), and so Pass of engine/engine.h.

#include <algorithm>
#include <utility>

#include "tandem/autograd/engine/pass/local_pass.h"
#include "tandem/core/status.h"

namespace tandem::autograd::engine {
namespace {

// The innermost pass whose node or callback this thread is running, if any. A
// pass that starts while this is set is a nested pass.
thread_local LocalPass* current_pass = nullptr;

}  // namespace

// Sets `current_pass` for the calling thread while in scope.
class LocalPass::CurrentPassScope {
 public:
  explicit CurrentPassScope(LocalPass* pass)
      : outer_(std::exchange(current_pass, pass)) {}
  CurrentPassScope(const CurrentPassScope&) = delete;
  CurrentPassScope& operator=(const CurrentPassScope&) = delete;
  ~CurrentPassScope() { current_pass = outer_; }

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
                                     options_.run_inputs,
                                     options_.stop_at_inputs));
  slots_.resize(plan_.num_slots());
  return absl::OkStatus();
}

absl::StatusOr<Gradients> LocalPass::Run() {
  TANDEM_RETURN_IF_ERROR(MarkStarted());
  const Future<Gradients> future = promise_.future();
  const auto run = [&] {
    Begin(caller_queue_);
    while (!future.IsReady()) caller_queue_.RunNext();
  };
  if (current_pass == nullptr) {
    run();
    return future.Wait();
  }
  // Each level of nesting takes more of this thread's stack, so a nested pass
  // may have to move to a new thread.
  outermost_ = &current_pass->outermost();
  if (const absl::Status called = CallWithEnoughStack(run); !called.ok()) {
    // A failed pass runs no node, but still tells its leaves and runs its final
    // callbacks.
    Fail(called);
    run();
  }
  return future.Wait();
}

Future<Gradients> LocalPass::Start(Executor* executor) {
  if (const absl::Status started = MarkStarted(); !started.ok()) {
    return Future<Gradients>(started);
  }
  const Future<Gradients> future = promise_.future();
  has_user_executor_ = executor != nullptr;
  Begin(executor != nullptr ? *executor : own_thread_.emplace(1));
  return future;
}

absl::Status LocalPass::MarkStarted() {
  {
    const MutexLock lock(mutex_);
    if (phase_ != Phase::kPrepared) {
      return FailedPrecondition("this pass has been started before");
    }
    phase_ = Phase::kRunning;
    threads_inside_ = 1;  // The caller, until Begin calls Leave.
    self_ = shared_from_this();
  }
  queues_.emplace_back();
  // A nested pass has no queues for devices: this thread may be the very worker
  // thread that would have to drain one.
  if (current_pass != nullptr) return absl::OkStatus();
  for (const Stream& stream : plan_.streams()) {
    is_single_threaded_ = false;
    if (std::ranges::find(queues_, stream.device(), &ReadyQueue::device) ==
        queues_.end()) {
      queues_.push_back({stream.device()});
    }
  }
  return absl::OkStatus();
}

void LocalPass::Begin(Executor& executor) {
  executor_ = &executor;
  absl::Status status;
  {
    const CurrentPassScope scope(this);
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
  // A pass that has not started keeps the error, and ends as soon as it starts.
  if (const MutexLock lock(mutex_); phase_ == Phase::kPrepared) {
    status_.Update(error);
    has_failed_ = true;
    return;
  }
  Enter([&] { return error; });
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

void LocalPass::Enter(absl::FunctionRef<absl::Status()> work) {
  {
    const MutexLock lock(mutex_);
    if (phase_ != Phase::kRunning || !status_.ok()) return;
    ++threads_inside_;
  }
  absl::Status outcome;
  {
    const CurrentPassScope scope(this);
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
    if (--threads_inside_ > 0 || !(has_failed_ || is_complete_)) return;
    phase_ = Phase::kFinishing;
    self = std::move(self_);
  }
  // Finish on this thread, since an error must not wait behind other work in
  // the user's executor.
  if (has_failed_ && has_user_executor_) return Finish();
  Task finish = [self] { self->Finish(); };
  if (!executor_->TryExecute(finish).ok()) Finish();
}

void LocalPass::Finish() {
  Gradients captured;
  for (const uint32_t slot : plan_.captures()) {
    captured.push_back(slot == Plan::kNone ? nullptr : slots_[slot]);
  }
  slots_ = {};
  queues_ = {};

  absl::Status status;
  // Take the final callbacks one at a time, since one may add another.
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
    const CurrentPassScope scope(this);
    status = CatchExceptions([&] { return callback(status); });
  }

  plan_ = {};
  roots_ = {};
  if (!status.ok()) return promise_.Set(status);
  promise_.Set(std::move(captured));
}

}  // namespace tandem::autograd::engine
