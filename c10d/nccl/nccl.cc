#include "tandem/c10d/nccl/nccl.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/nccl/library/calls.h"
#include "tandem/c10d/nccl/library/communicator.h"
#include "tandem/c10d/nccl/library/integer_average.h"
#include "tandem/c10d/nccl/library/watchdog.h"
#include "tandem/c10d/nccl/ordering/agreement.h"
#include "tandem/c10d/nccl/ordering/launch_order.h"
#include "tandem/c10d/net/connection/address.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/core/cuda/cuda.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

using State = nccl::Communicator::State;

// How long a caller waits for the communicator to be freed, after which that
// goes on in the background. Close takes the longer time if the group failed
// during a launch, which may still put work on the stream until the abort ends.
constexpr absl::Duration kTeardownWait = absl::Seconds(1);
constexpr absl::Duration kTeardownWaitAfterFailedLaunch = absl::Seconds(20);

// The NCCL backend. All operations run on one stream of its own, except those
// that are captured in a graph. Each passes through these stages:
//
//   1. Expect, during the issuing call, announces the operation to the peers
//      (Agreement) and queues it for the GPU (LaunchOrder).
//   2. Begin makes it the operation to launch. Advance then waits for its turn
//      on the GPU, makes the NCCL calls, and returns kQueued once NCCL has put
//      them on the stream.
//   3. When the stream has passed it, Advance returns kDone as soon as the
//      peers are known to have issued a matching operation.
//
// NCCL has no timeouts and may not notice a dead peer, so failures are learnt
// from the FailureDetector. The Watchdog's thread ends the communicator.
//
// The group makes one call at a time: see Backend.
class Nccl final : public Backend {
 public:
  Nccl(Allocator allocator, Storage barrier_buffer,
       std::shared_ptr<net::FailureDetector> detector,
       std::shared_ptr<nccl::Agreement> agreement,
       std::shared_ptr<nccl::Communicator> communicator,
       std::shared_ptr<nccl::Watchdog> watchdog)
      : allocator_(std::move(allocator)),
        barrier_buffer_(std::move(barrier_buffer)),
        detector_(std::move(detector)),
        agreement_(std::move(agreement)),
        communicator_(std::move(communicator)),
        watchdog_(std::move(watchdog)) {}

  // The request counts only if the group was never closed.
  ~Nccl() override { watchdog_->Abort(Cancelled("the group was dropped")); }

  std::string_view name() const override { return "nccl"; }
  absl::Status Supports(const Operation& operation) const override {
    return nccl::Supports(operation);
  }
  Allocator allocator() const override { return allocator_; }
  Stream stream() const override { return barrier_buffer_.stream(); }
  bool CanCapture() const override { return true; }
  EventCount& doorbell() override { return detector_->event_count(); }

  void Expect(Operation& operation) override {
    agreement_->Announce(operation);
    launch_order_.Enqueue(&doorbell());
    watchdog_->NoteActivity();
    if (operation.is_captured()) watchdog_->NoteCapture();
  }

  void Begin(Operation& operation) override {
    launching_ = &operation;
    has_launched_ = false;
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    watchdog_->NoteActivity();
    return &operation == launching_ ? Launch(operation) : Confirm(operation);
  }

  bool HasLeft(int rank) const override { return detector_->HasLeft(rank); }

  absl::Status CheckPeers() override {
    absl::Status peer_failure = detector_->failure();
    if (has_failed_or_closed_) return peer_failure;
    watchdog_->NoteActivity();
    TANDEM_RETURN_IF_ERROR(CheckReplays());
    // A disagreement explains a peer's failure, and a failure explains a close,
    // whose error is Unavailable.
    const absl::Status compared = agreement_->CompareAndCheckForClosedPeers();
    if (!absl::IsUnavailable(compared)) TANDEM_RETURN_IF_ERROR(compared);
    TANDEM_RETURN_IF_ERROR(peer_failure);
    TANDEM_RETURN_IF_ERROR(compared);
    return communicator_->Poll().status();
  }

  absl::Status BlameStragglers(const Operation& operation) override {
    return agreement_->BlameStragglers(&operation);
  }

  void Fail(const absl::Status& cause) override {
    has_failed_or_closed_ = true;
    launch_order_.RemoveGroup(&doorbell(), watchdog_->ended());
    agreement_->Fail(cause);
    watchdog_->Abort(cause);
    // The caller is about to end its capture, and may destroy the stream, on
    // which a thread of NCCL's may be launching until the abort stops it.
    if (is_in_launch() && launching_->is_captured()) {
      watchdog_->ended().WaitFor(kTeardownWait);
    }
  }

  void Interrupt(const absl::Status& cause) override {
    watchdog_->Abort(cause);
  }

  void Close() override {
    has_failed_or_closed_ = true;
    agreement_->Close();
    watchdog_->Close();
    watchdog_->ended().WaitFor(is_in_launch() ? kTeardownWaitAfterFailedLaunch
                                              : kTeardownWait);
  }

 private:
  // Returns whether NCCL has been called for an operation that is not known to
  // be on its stream.
  bool is_in_launch() const { return launching_ != nullptr && has_launched_; }

  // Fails if the communicator has failed while only graphs were using it. The
  // error is Aborted, since the front end takes no notice of an Unavailable
  // peer while nothing is pending.
  absl::Status CheckReplays() {
    if (!watchdog_->has_captured() || agreement_->HasUnconfirmed()) {
      return absl::OkStatus();
    }
    const absl::Status error = communicator_->Poll().status();
    if (error.ok()) return absl::OkStatus();
    return Blame(
        absl::AbortedError(absl::StrFormat(
            "a graph's replay may have been cut short: %s", error.message())),
        RanksAtFault(error));
  }

  // Works towards putting `operation` on the stream. Returns kStalled while
  // another group's operation is ahead of it on the GPU or NCCL is still
  // launching it, and then kQueued. An average of integers takes two launches.
  absl::StatusOr<Progress> Launch(const Operation& operation) {
    // A graph cannot wait for work outside it, and runs when the user says.
    const bool is_serial =
        !communicator_->library().orders_launches && !operation.is_captured();
    if (!has_launched_) {
      has_launched_ = launch_order_.IsTurnOf(&doorbell());
      if (!has_launched_) return Progress::kStalled;
      if (is_serial) launch_order_.WaitForLastEnd(stream());
      if (nccl::IntegerAverage::IsNeededFor(operation)) {
        TANDEM_ASSIGN_OR_RETURN(average_, nccl::IntegerAverage::Create(
                                              operation, allocator_, stream()));
      }
      nccl::Launch(average_ ? average_->distribute() : operation,
                   barrier_buffer_, *communicator_);
    }
    // Until NCCL is idle the kernel may not be on the stream.
    TANDEM_ASSIGN_OR_RETURN(const State state, communicator_->Poll());
    if (state != State::kIdle) return Progress::kStalled;
    if (average_ && !average_->has_averaged_rows()) {
      TANDEM_RETURN_IF_ERROR(average_->AverageRows());
      nccl::Launch(average_->collect(), barrier_buffer_, *communicator_);
      return Progress::kMoved;
    }
    average_.reset();
    if (is_serial) launch_order_.RecordEnd(stream());
    launch_order_.EndTurn();
    launching_ = nullptr;
    return Progress::kQueued;
  }

  // Returns kDone once `operation`, which the stream has passed, is known to
  // have succeeded. The stream also passes kernels that an abort has ended.
  absl::StatusOr<Progress> Confirm(const Operation& operation) {
    TANDEM_ASSIGN_OR_RETURN(const State state, communicator_->Poll());
    TANDEM_RETURN_IF_ERROR(agreement_->Compare());
    return state != State::kFailing && agreement_->TryToConfirm(operation)
               ? Progress::kDone
               : Progress::kStalled;
  }

  const Allocator allocator_;
  // One byte on the GPU, which a barrier allreduces. The stream on which it was
  // allocated is the backend's stream.
  const Storage barrier_buffer_;
  const std::shared_ptr<net::FailureDetector> detector_;
  const std::shared_ptr<nccl::Agreement> agreement_;
  // The steps of launching_, if that is an average of integers. After a
  // failure, its buffer must stay until Close has waited for the abort.
  std::optional<nccl::IntegerAverage> average_;
  const std::shared_ptr<nccl::Communicator> communicator_;
  const std::shared_ptr<nccl::Watchdog> watchdog_;
  // The operation that has begun but is not yet on the stream, if any.
  const Operation* launching_ = nullptr;
  // Shared with all other groups on this GPU.
  nccl::LaunchOrder& launch_order_ = nccl::LaunchOrder::Of(allocator_.device());
  // Whether launching_ has had its turn, and its NCCL calls have been made.
  bool has_launched_ = false;
  bool has_failed_or_closed_ = false;
};

}  // namespace

BackendFactory NcclBackend(int device, NetworkOptions network) {
  return [device, network = std::move(network)](BackendContext& context)
             -> absl::StatusOr<std::unique_ptr<Backend>> {
    // The failure detector has a socket for each neighbour. NCCL needs more,
    // and so does a send or receive with any other rank.
    TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
        net::FailureDetector::DescriptorsFor(context.size()),
        absl::StrFormat("besides NCCL's own, an nccl group of %d ranks",
                        context.size())));
    // Open the GPU before any call to NCCL, which reports a missing GPU poorly
    // and then leaves the thread inside an open ncclGroupStart.
    const absl::StatusOr<Device> gpu = cuda::OpenDevice(device);
    TANDEM_RETURN_IF_ERROR(
        Annotate(gpu.status(), "the nccl backend needs a GPU"));
    TANDEM_ASSIGN_OR_RETURN(const Stream stream, gpu->NewStream());
    TANDEM_ASSIGN_OR_RETURN(const Allocator allocator,
                            allocator::CachingAllocator::Create(*gpu));
    TANDEM_ASSIGN_OR_RETURN(const Storage barrier_buffer,
                            allocator.Allocate(1, stream));
    TANDEM_ASSIGN_OR_RETURN(const std::string address,
                            net::ChooseAddress(context, network));
    TANDEM_ASSIGN_OR_RETURN(
        const std::shared_ptr<net::FailureDetector> detector,
        net::FailureDetector::Connect(context,
                                      {.address = address, .backend = "nccl"}));
    const auto report = [&](const absl::Status& error) {
      detector->ReportFailure(error);
      return error;
    };
    const auto communicator = nccl::Communicator::Create(device);
    if (!communicator.ok()) return report(communicator.status());
    const auto agreement = nccl::Agreement::Create(*detector, context.rank());
    const auto watchdog =
        nccl::Watchdog::Start({*communicator, detector, agreement}, context);
    if (!watchdog.ok()) return report(watchdog.status());
    auto backend = std::make_unique<Nccl>(allocator, barrier_buffer, detector,
                                          agreement, *communicator, *watchdog);
    absl::Status connected =
        (*communicator)->Init(context, [&] { return detector->failure(); });
    if (connected.ok()) return backend;
    // NCCL's thread may still be connecting, and the program may exit next.
    backend->Fail(connected);
    (*watchdog)->ended().WaitFor(kTeardownWait);
    return connected;
  };
}

}  // namespace tandem::c10d
