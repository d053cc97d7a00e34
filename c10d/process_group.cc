#include "tandem/c10d/process_group.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

#include "tandem/c10d/rendezvous.h"
#include "tandem/c10d/scheduler.h"
#include "tandem/core/status.h"
#include "tandem/core/thread.h"

namespace tandem::c10d {
namespace {

constexpr absl::Duration kMaxWaitOnDrop = absl::Seconds(5);

// As many callbacks as this may block at once without holding up others.
constexpr int kMaxCallbackThreads = 64;

absl::StatusOr<Placement> PlacementFor(const InitOptions& options) {
  if (!options.rank && !options.size) return PlacementFromEnvironment();
  if (!options.rank || !options.size) {
    return InvalidArgument(
        "the options must give both rank and size, or neither");
  }
  if (*options.size < 1 || *options.size > kMaxRanks || *options.rank < 0 ||
      *options.rank >= *options.size) {
    return InvalidArgument(
        "rank %d of %d is out of range; a group has 1 to %d ranks",
        *options.rank, *options.size, kMaxRanks);
  }
  return Placement{*options.rank, *options.size};
}

absl::Status Validate(const Request& request, int size) {
  const Signature& signature = request.signature;
  if (signature.root < 0 || signature.root >= size) {
    return InvalidArgument("root %d is not a rank of this group of %d",
                           signature.root, size);
  }
  if (request.tensor == nullptr) return absl::OkStatus();
  const Tensor& tensor = *request.tensor;
  if (!IsDefinedFor(signature.op(), tensor.dtype())) {
    return InvalidArgument("the reduction %s is not defined for %s",
                           NameOf(signature.op()), NameOf(tensor.dtype()));
  }
  if (request.writes) TANDEM_RETURN_IF_ERROR(tensor.CheckWritable());
  if (!tensor.storage().is_cpu()) {
    return Unimplemented("the tensor is on %s, and only the CPU is supported",
                         tensor.storage().stream().device().name());
  }
  return absl::OkStatus();
}

Signature SignatureFor(Collective kind, const Tensor& tensor) {
  return {.count = static_cast<uint64_t>(tensor.numel()),
          .kind = kind,
          .dtype_code = static_cast<uint8_t>(tensor.dtype())};
}

}  // namespace

class ProcessGroup::State {
 public:
  static absl::StatusOr<std::shared_ptr<State>> Create(
      std::shared_ptr<Rendezvous> rendezvous, const InitOptions& options) {
    TANDEM_ASSIGN_OR_RETURN(
        std::unique_ptr<Backend> backend,
        CatchExceptions([&] { return options.backend(*rendezvous); }));
    if (backend == nullptr) {
      return InvalidArgument("the backend's factory returned null");
    }
    std::unique_ptr<State> state(new State(std::move(rendezvous)));
    TANDEM_ASSIGN_OR_RETURN(
        state->scheduler_, Scheduler::Start(std::move(backend),
                                            {.rank = state->rank_,
                                             .timeout = options.timeout,
                                             .crowded = state->core_share_ < 1,
                                             .callbacks = &state->callbacks_}));
    return std::shared_ptr<State>(state.release(), CloseAndDelete);
  }

  const Member& self() const { return members()[rendezvous_->rank()]; }
  absl::Span<const Member> members() const { return rendezvous_->members(); }
  int rank() const { return rank_; }
  int size() const { return size_; }
  double core_share() const { return core_share_; }
  Scheduler& scheduler() const { return *scheduler_; }

  Future<> Issue(const Request& request) const {
    absl::Status status = Validate(request, size_);
    if (status.ok()) status = scheduler_->backend().Supports(request.signature);
    if (status.ok()) return scheduler_->Submit(request);
    return scheduler_->Refuse(Annotate(status, NameOf(request.signature.kind)));
  }

  absl::Status Close() {
    scheduler_->Drain();
    std::call_once(close_once_, [&] {
      close_status_ = scheduler_->Close();
      close_status_.Update(rendezvous_->Leave(
          close_status_, [&] { return scheduler_->CheckPeers(); }));
    });
    return close_status_;
  }

 private:
  explicit State(std::shared_ptr<Rendezvous> rendezvous)
      : rendezvous_(std::move(rendezvous)),
        rank_(rendezvous_->rank()),
        size_(static_cast<int>(members().size())),
        core_share_(CoreShare(members(), rank_)) {}

  // Closing may wait for peers and for callbacks, one of which may be the
  // caller. So it gets a thread of its own, which can be left to finish.
  static void CloseAndDelete(State* state) {
    Promise<> promise;
    const Future<> deleted = promise.future();
    auto closer = StartThread("tandem-close",
                              [state, promise = std::move(promise)]() mutable {
                                state->Close().IgnoreError();
                                delete state;
                                promise.Set();
                              });
    if (!closer.ok()) {
      state->scheduler_->Abort(closer.status());
      state->Close().IgnoreError();
      delete state;
    } else if (!OnLibraryThread() && deleted.WaitFor(kMaxWaitOnDrop)) {
      closer->join();
    } else {
      closer->detach();
    }
  }

  const std::shared_ptr<Rendezvous> rendezvous_;
  const int rank_;
  const int size_;
  const double core_share_;
  ThreadPool callbacks_{kMaxCallbackThreads};
  std::shared_ptr<Scheduler> scheduler_;
  std::once_flag close_once_;
  absl::Status close_status_;
};

absl::StatusOr<ProcessGroup> ProcessGroup::Create(const InitOptions& options) {
  const auto create = [&]() -> absl::StatusOr<ProcessGroup> {
    if (!options.backend) return InvalidArgument("the options name no backend");
    if (options.timeout <= absl::ZeroDuration()) {
      return InvalidArgument("the timeout must be positive, not %s",
                             absl::FormatDuration(options.timeout));
    }
    TANDEM_ASSIGN_OR_RETURN(const Placement placement, PlacementFor(options));
    TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<Rendezvous> rendezvous,
                            Rendezvous::Join({placement, options.timeout,
                                              options.store, options.name}));
    const auto state = State::Create(rendezvous, options);
    absl::Status status = state.status();
    if (status.ok() && options.publish) {
      status = CatchExceptions([&] {
        options.publish(ProcessGroup(*state));
        return absl::OkStatus();
      });
    }
    // Through the store, so that it needs nothing from the backend.
    if (status.ok()) status = rendezvous->Complete();
    if (status.ok()) return ProcessGroup(*state);
    if (state.ok()) (*state)->scheduler().Abort(status);
    rendezvous->Leave(status, absl::OkStatus).IgnoreError();
    return status;
  };
  absl::StatusOr<ProcessGroup> group = create();
  if (!group.ok()) {
    return Annotate(group.status(), "cannot create the process group");
  }
  return group;
}

int ProcessGroup::rank() const { return state_->rank(); }

int ProcessGroup::size() const { return state_->size(); }

absl::Span<const Member> ProcessGroup::members() const {
  return state_->members();
}

std::string_view ProcessGroup::backend_name() const {
  return state_->scheduler().backend().name();
}

int ProcessGroup::cores_per_rank() const {
  return std::max(static_cast<int>(state_->core_share()), 1);
}

Allocator ProcessGroup::allocator() const {
  return state_->scheduler().backend().allocator();
}

Future<> ProcessGroup::AllReduce(const Tensor& tensor, ReduceOp op) const {
  Signature signature = SignatureFor(Collective::kAllReduce, tensor);
  // Saturates, so that a value far out of range cannot wrap into a valid one.
  signature.op_code = static_cast<uint16_t>(
      std::min<unsigned>(static_cast<unsigned>(op), UINT16_MAX));
  return state_->Issue({signature, &tensor, /*reads=*/true, /*writes=*/true});
}

Future<> ProcessGroup::Broadcast(const Tensor& tensor, int root) const {
  Signature signature = SignatureFor(Collective::kBroadcast, tensor);
  signature.root = root;
  return state_->Issue({signature, &tensor, /*reads=*/root == rank(),
                        /*writes=*/root != rank()});
}

Future<> ProcessGroup::Barrier() const {
  return state_->Issue({.signature = {.kind = Collective::kBarrier}});
}

void ProcessGroup::Abort(std::string_view reason) const {
  state_->scheduler().Abort(
      Cancelled("%s aborted: %s", state_->self().Describe(), reason));
}

absl::Status ProcessGroup::Close() const { return state_->Close(); }

}  // namespace tandem::c10d
