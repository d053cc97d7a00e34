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
#include "tandem/c10d/nccl/ordering/agreement.h"
#include "tandem/c10d/nccl/ordering/launch_order.h"
#include "tandem/c10d/net/failure_detector.h"
#include "tandem/c10d/net/peer_sockets.h"
#include "tandem/core/cuda/cuda.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// The NCCL backend. All operations run on one stream of its own, and each
// passes through these stages:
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
// from the FailureDetector.
//
// The group makes one call at a time: see Backend.
class Nccl final : public Backend {
 public:
  Nccl(int rank, Allocator allocator, Storage barrier_buffer,
       std::unique_ptr<FailureDetector> detector,
       std::unique_ptr<nccl::Communicator> communicator)
      : allocator_(std::move(allocator)),
        barrier_buffer_(std::move(barrier_buffer)),
        detector_(std::move(detector)),
        agreement_(*detector_, rank),
        communicator_(std::move(communicator)) {}

  std::string_view name() const override { return "nccl"; }
  absl::Status Supports(const Operation& operation) const override {
    return nccl::Supports(operation);
  }
  Allocator allocator() const override { return allocator_; }
  Stream stream() const override { return barrier_buffer_.stream(); }
  EventCount& doorbell() override { return detector_->event_count(); }

  void Expect(Operation& operation) override {
    agreement_.Announce(operation);
    launch_order_.Enqueue(this);
  }

  void Begin(Operation& operation) override {
    launching_ = &operation;
    has_launched_ = false;
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    if (&operation == launching_) return Launch(operation);
    TANDEM_RETURN_IF_ERROR(communicator_->Poll().status());
    TANDEM_RETURN_IF_ERROR(agreement_.Compare());
    return agreement_.IsPending(operation) ? Progress::kStalled
                                           : Progress::kDone;
  }

  bool HasLeft(int rank) const override { return detector_->HasLeft(rank); }

  absl::Status CheckPeers() override {
    absl::Status peer_failure = detector_->failure();
    if (has_failed_or_closed_) return peer_failure;
    // Find the stragglers that have closed before comparing. Everything that
    // such a peer announced has already arrived, so if it is still a straggler
    // afterwards, it closed without issuing the operation.
    std::vector<int> closed = agreement_.Stragglers();
    std::erase_if(closed,
                  [&](int rank) { return !detector_->HasClosed(rank); });
    TANDEM_RETURN_IF_ERROR(agreement_.Compare());
    TANDEM_RETURN_IF_ERROR(peer_failure);
    for (const int rank : agreement_.Stragglers()) {
      if (std::ranges::count(closed, rank) > 0) {
        return detector_->members()[rank].ClosedTooSoon();
      }
    }
    return communicator_->Poll().status();
  }

  absl::Status BlameStragglers(const Operation& operation) override {
    return detector_->BlameStragglers(operation, std::nullopt);
  }

  void Fail(const absl::Status& cause) override {
    has_failed_or_closed_ = true;
    launch_order_.RemoveGroup(this);
    detector_->ReportFailure(cause);
    communicator_->StartShutdown(/*orderly=*/false);
  }

  void Close() override {
    has_failed_or_closed_ = true;
    detector_->ReportClose();
    communicator_->StartShutdown(/*orderly=*/true);
    communicator_->AwaitShutdown();
  }

 private:
  // Works towards putting `operation` on the stream. Returns kStalled while
  // another group's operation is ahead of it on the GPU or NCCL is still
  // launching it, and then kQueued. An average of integers takes two launches.
  absl::StatusOr<Progress> Launch(const Operation& operation) {
    if (!has_launched_) {
      has_launched_ = launch_order_.TryToStart(this, stream());
      if (!has_launched_) return Progress::kStalled;
      if (nccl::IntegerAverage::IsNeededFor(operation)) {
        TANDEM_ASSIGN_OR_RETURN(average_, nccl::IntegerAverage::Create(
                                              operation, allocator_, stream()));
      }
      TANDEM_RETURN_IF_ERROR(
          nccl::Launch(average_ ? average_->distribute() : operation,
                       barrier_buffer_, *communicator_));
    }
    // Until NCCL is idle the kernel may not be on the stream.
    TANDEM_ASSIGN_OR_RETURN(const bool idle, communicator_->Poll());
    if (!idle) return Progress::kStalled;
    if (average_ && !average_->has_averaged_rows()) {
      TANDEM_RETURN_IF_ERROR(average_->AverageRows());
      TANDEM_RETURN_IF_ERROR(
          nccl::Launch(average_->collect(), barrier_buffer_, *communicator_));
      return Progress::kMoved;
    }
    average_.reset();
    launch_order_.Finish(stream());
    launching_ = nullptr;
    return Progress::kQueued;
  }

  const Allocator allocator_;
  // One byte on the GPU, which a barrier allreduces. The stream on which it was
  // allocated is the backend's stream.
  const Storage barrier_buffer_;
  const std::unique_ptr<FailureDetector> detector_;
  nccl::Agreement agreement_;
  // The steps of launching_, if that is an average of integers. After a
  // failure, its buffer must outlive the communicator.
  std::optional<nccl::IntegerAverage> average_;
  const std::unique_ptr<nccl::Communicator> communicator_;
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
    // The failure detector has a socket for each peer. NCCL needs more.
    TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
        context.size() + 1,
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
                            ChooseAddress(context, network));
    TANDEM_ASSIGN_OR_RETURN(auto detector,
                            FailureDetector::Connect(context, address));
    auto communicator = nccl::Communicator::Create(context, device, *detector);
    if (!communicator.ok()) {
      detector->ReportFailure(communicator.status());
      return communicator.status();
    }
    return std::make_unique<Nccl>(context.rank(), allocator, barrier_buffer,
                                  std::move(detector),
                                  *std::move(communicator));
  };
}

}  // namespace tandem::c10d
