#include "tandem/c10d/net/backend/network_backend.h"

#include <optional>
#include <utility>
#include <vector>

#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/net/backend/executor.h"
#include "tandem/c10d/net/backend/transport_links.h"
#include "tandem/c10d/net/connection/address.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

// How long a broken link waits for the failure detector to explain it. A peer
// says why before it drops its connections, but on another socket.
constexpr absl::Duration kExplanationTimeout = absl::Milliseconds(500);

// The group makes one call at a time: see Backend.
class NetworkBackend final : public Backend {
 public:
  NetworkBackend(NetworkBackendOptions options, absl::Duration timeout,
                 std::unique_ptr<FailureDetector> detector,
                 std::unique_ptr<Transport> transport)
      : name_(std::move(options.name)),
        allocator_(std::move(options.allocator)),
        timeout_(timeout),
        detector_(std::move(detector)),
        rank_(detector_->connector().rank()),
        transport_(std::move(transport)),
        executor_(
            *transport_,
            std::make_shared<algorithms::Topology>(std::move(options.topology)),
            rank_),
        links_(*transport_, *detector_),
        matcher_(links_, rank_, std::ssize(detector_->members())) {}

  ~NetworkBackend() override { Disconnect(); }

  std::string_view name() const override { return name_; }
  Allocator allocator() const override { return allocator_; }
  EventCount& doorbell() override { return detector_->event_count(); }
  bool HasLeft(int rank) const override { return detector_->HasLeft(rank); }
  bool AreTransfersQuiet() override { return matcher_.AreTransfersQuiet(); }

  bool ReportFinishedTo(std::vector<const Operation*>& finished) override {
    matcher_.ReportFinishedTo(finished);
    return true;
  }

  void Begin(Operation& operation) override {
    if (!IsCollective(operation.kind())) {
      ++pending_transfers_;
      return matcher_.Begin(operation);
    }
    in_collective_ = true;
    detector_->SetLastCollective(operation.signature);
    executor_.Begin(operation);
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    const bool is_collective = IsCollective(operation.kind());
    absl::StatusOr<Progress> progress =
        is_collective ? executor_.Advance() : AdvanceTransfers(operation);
    if (!progress.ok()) return NameThisRank(progress.status());
    if (*progress != Progress::kDone) return progress;
    if (is_collective) {
      in_collective_ = false;
      last_finished_ = operation.signature;
    } else {
      --pending_transfers_;
    }
    return progress;
  }

  absl::Status CheckPeers() override {
    if (!is_connected_ || (!in_collective_ && pending_transfers_ == 0)) {
      return detector_->failure();
    }
    // The group polls once more after this call, and then may sleep.
    if (in_collective_) transport_->PrepareToSleep(Channel::kCollectives);
    if (pending_transfers_ > 0) transport_->PrepareToSleep(Channel::kTransfers);

    TANDEM_RETURN_IF_ERROR(detector_->reported_failure());
    TANDEM_RETURN_IF_ERROR(detector_->connector().accept_error());
    if (in_collective_) TANDEM_RETURN_IF_ERROR(CheckCollective());
    if (pending_transfers_ > 0) TANDEM_RETURN_IF_ERROR(CheckTransfers());
    // A rank that has ended may have done its part in a collective that all
    // have begun, and then only a broken link counts. In any other case this
    // rank may be waiting for a healthy peer, and never get to the dead one's
    // link.
    return in_collective_ && executor_.has_agreed() ? absl::OkStatus()
                                                    : detector_->OverdueDeath();
  }

  absl::Status BlameStragglers(const Operation& operation) override {
    const bool all_have_begun =
        IsCollective(operation.kind()) && executor_.has_agreed();
    return detector_->BlameStragglers(
        operation, all_have_begun ? operation.signature : last_finished_);
  }

  void Fail(const absl::Status& cause) override {
    detector_->ReportFailure(cause);
    Disconnect();
  }

  void Close() override {
    if (is_connected_) transport_->Flush(Deadline::After(timeout_));
    detector_->ReportClose();
    Disconnect();
  }

 private:
  // Advances all sends and receives, and returns the progress of `operation`.
  absl::StatusOr<Progress> AdvanceTransfers(Operation& operation) {
    // The matcher posts messages, a poll moves them, and the matcher then finds
    // them complete.
    TANDEM_ASSIGN_OR_RETURN(const Progress before, matcher_.Advance(operation));
    if (before == Progress::kDone) return before;
    TANDEM_ASSIGN_OR_RETURN(const bool moved,
                            transport_->Poll(Channel::kTransfers));
    if (!moved) return before;
    TANDEM_ASSIGN_OR_RETURN(const Progress after, matcher_.Advance(operation));
    return after == Progress::kDone ? after : Progress::kMoved;
  }

  // Returns an error if the collective needs a link that has ended.
  absl::Status CheckCollective() {
    for (const Message* message : executor_.PendingMessages()) {
      const absl::Status link = transport_->CheckLink(
          message->peer, message->channel, message->sends);
      if (!link.ok()) return Explain(message->peer, link);
    }
    return absl::OkStatus();
  }

  // Returns an error if a send or receive needs a link that has ended.
  absl::Status CheckTransfers() {
    for (const int peer : matcher_.AwaitedPeers()) detector_->Watch(peer);
    const std::optional<int> lost = matcher_.FindLostPeer();
    if (!lost) return absl::OkStatus();
    absl::Status link =
        transport_->CheckLink(*lost, Channel::kTransfers, false);
    link.Update(transport_->CheckLink(*lost, Channel::kTransfers, true));
    return Explain(*lost, link);
  }

  // Returns the cause of `link_error` on the link to `peer`, or OK while that
  // may still become known.
  absl::Status Explain(int peer, const absl::Status& link_error) {
    detector_->Watch(peer);
    TANDEM_RETURN_IF_ERROR(detector_->ExplainLeaving(peer));
    if (!explanation_deadline_) {
      explanation_deadline_ = Deadline::After(kExplanationTimeout);
    }
    if (!explanation_deadline_->Expired()) return absl::OkStatus();
    return Blame(Unavailable("the connection to %s broke: %s",
                             detector_->members()[peer].Describe(),
                             link_error.message()),
                 {peer});
  }

  // Adds this rank's name to `status` if that says it has run out of something,
  // since all ranks will report it.
  absl::Status NameThisRank(const absl::Status& status) const {
    if (!absl::IsResourceExhausted(status)) return status;
    return Annotate(status, detector_->members()[rank_].Describe());
  }

  void Disconnect() {
    if (std::exchange(is_connected_, false)) transport_->Abort();
  }

  const std::string name_;
  const Allocator allocator_;
  const absl::Duration timeout_;  // The group's.
  const std::unique_ptr<FailureDetector> detector_;
  const int rank_;
  const std::unique_ptr<Transport> transport_;
  bool is_connected_ = true;  // Until the transport is aborted.

  Executor executor_;
  bool in_collective_ = false;  // Whether one has begun and is not done.
  std::optional<Signature> last_finished_;

  TransportLinks links_;
  MessageMatcher matcher_;
  int pending_transfers_ = 0;  // The operations that the matcher has.

  // Set at the first broken link, which always ends in a failure.
  std::optional<Deadline> explanation_deadline_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateNetworkBackend(
    BackendContext& context, NetworkBackendOptions options) {
  TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
      FailureDetector::DescriptorsFor(context.size()) + options.descriptors,
      absl::StrFormat("a %s group of %d ranks", options.name, context.size())));
  TANDEM_ASSIGN_OR_RETURN(
      const std::string address,
      ChooseAddress(context, options.network, kBackendVariables));
  TANDEM_ASSIGN_OR_RETURN(
      std::unique_ptr<FailureDetector> detector,
      FailureDetector::Connect(
          context, {address, options.uses_local_sockets, options.name}));
  absl::StatusOr<std::unique_ptr<Transport>> transport = options.make_transport(
      *detector, address, options.topology.NeighboursOf(context.rank()));
  if (!transport.ok()) {
    detector->ReportFailure(Annotate(
        transport.status(), detector->members()[context.rank()].Describe()));
    return transport.status();
  }
  return std::make_unique<NetworkBackend>(std::move(options), context.timeout(),
                                          std::move(detector),
                                          *std::move(transport));
}

}  // namespace tandem::c10d::net
