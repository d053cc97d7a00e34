#include "tandem/c10d/nccl/nccl.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/nccl/library/calls.h"
#include "tandem/c10d/nccl/library/communicator.h"
#include "tandem/c10d/nccl/ordering/agreement.h"
#include "tandem/c10d/nccl/ordering/launch_order.h"
#include "tandem/c10d/net/failure_detector.h"
#include "tandem/c10d/net/peer_sockets.h"
#include "tandem/core/cuda/cuda.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

class Nccl final : public Backend {
 public:
  Nccl(int rank, Allocator allocator, Storage token,
       std::unique_ptr<FailureDetector> detector,
       std::unique_ptr<nccl::Communicator> communicator)
      : allocator_(std::move(allocator)),
        token_(std::move(token)),
        detector_(std::move(detector)),
        agreement_(*detector_, rank),
        communicator_(std::move(communicator)) {}

  std::string_view name() const override { return "nccl"; }
  absl::Status Supports(const Operation& operation) const override {
    return nccl::Supports(operation);
  }
  Allocator allocator() const override { return allocator_; }
  Stream stream() const override { return token_.stream(); }
  EventCount& doorbell() override { return detector_->event_count(); }

  void Expect(Operation& operation) override {
    agreement_.Announce(operation);
    order_.Join(this);
  }

  void Begin(Operation& operation) override {
    launching_ = &operation;
    has_turn_ = false;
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
    absl::Status peers = detector_->failure();
    if (ended_) return peers;
    // First, since all that a peer said before it closed has then been heard.
    std::vector<int> closed = agreement_.Stragglers();
    std::erase_if(closed,
                  [&](int rank) { return !detector_->HasClosed(rank); });
    TANDEM_RETURN_IF_ERROR(agreement_.Compare());
    TANDEM_RETURN_IF_ERROR(peers);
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
    ended_ = true;
    order_.Leave(this);
    detector_->ReportFailure(cause);
    communicator_->BeginToEnd(/*orderly=*/false);
  }

  void Close() override {
    ended_ = true;
    detector_->ReportClose();
    communicator_->BeginToEnd(/*orderly=*/true);
    communicator_->AwaitEnd();
  }

 private:
  absl::StatusOr<Progress> Launch(const Operation& operation) {
    if (!has_turn_) {
      has_turn_ = order_.TryToStart(this, stream());
      if (!has_turn_) return Progress::kStalled;
      TANDEM_RETURN_IF_ERROR(nccl::Launch(operation, token_, *communicator_));
    }
    // Until NCCL is idle the kernel may not be on the stream.
    TANDEM_ASSIGN_OR_RETURN(const bool idle, communicator_->Poll());
    if (!idle) return Progress::kStalled;
    order_.Finish(stream());
    launching_ = nullptr;
    return Progress::kQueued;
  }

  const Allocator allocator_;
  const Storage
      token_;  // What a barrier reduces. It is on the backend's stream.
  const std::unique_ptr<FailureDetector> detector_;
  nccl::Agreement agreement_;
  const std::unique_ptr<nccl::Communicator> communicator_;
  const Operation* launching_ = nullptr;
  nccl::LaunchOrder& order_ = nccl::LaunchOrder::Of(allocator_.device());
  bool has_turn_ = false;
  bool ended_ = false;
};

}  // namespace

BackendFactory NcclBackend(int device, NetworkOptions network) {
  return [device, network = std::move(network)](BackendContext& context)
             -> absl::StatusOr<std::unique_ptr<Backend>> {
    // First, since NCCL reports a missing GPU badly and leaves a group open.
    const absl::StatusOr<Device> gpu = cuda::OpenDevice(device);
    TANDEM_RETURN_IF_ERROR(
        Annotate(gpu.status(), "the nccl backend needs a GPU"));
    TANDEM_ASSIGN_OR_RETURN(const Stream stream, gpu->NewStream());
    TANDEM_ASSIGN_OR_RETURN(const Allocator allocator,
                            allocator::CachingAllocator::Create(*gpu));
    TANDEM_ASSIGN_OR_RETURN(const Storage token, allocator.Allocate(1, stream));
    TANDEM_ASSIGN_OR_RETURN(const std::string address,
                            ChooseAddress(context, network));
    TANDEM_ASSIGN_OR_RETURN(auto detector,
                            FailureDetector::Connect(context, address));
    auto communicator = nccl::Communicator::Create(context, device, *detector);
    if (!communicator.ok()) {
      detector->ReportFailure(communicator.status());
      return communicator.status();
    }
    return std::make_unique<Nccl>(context.rank(), allocator, token,
                                  std::move(detector),
                                  *std::move(communicator));
  };
}

}  // namespace tandem::c10d
