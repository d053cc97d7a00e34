#include "tandem/c10d/gloo/backend/network.h"

#include <cstdlib>
#include <numeric>
#include <utility>

#include "tandem/c10d/net/peer_sockets.h"
#include "tandem/core/future.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::gloo {
namespace {

// Runs `task` on a thread that blocks SIGPIPE.
template <typename F>
Future<> RunOn(Executor& threads, F task) {
  return Future<>().Then(threads, std::move(task));
}

absl::StatusOr<std::string> AddressFor(BackendContext& context,
                                       NetworkOptions options) {
  const char* names = std::getenv("GLOO_SOCKET_IFNAME");
  if (!options.interface.empty() || !options.address.empty() ||
      names == nullptr) {
    return ChooseAddress(context, options);
  }
  options.interface = names;
  options.interface = options.interface.substr(0, options.interface.find(','));
  absl::StatusOr<std::string> address = ChooseAddress(context, options);
  TANDEM_RETURN_IF_ERROR(Annotate(address.status(), "GLOO_SOCKET_IFNAME"));
  return address;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Network>> Network::Connect(
    BackendContext& context, NetworkOptions options, EventCount* event_count) {
  TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
      DescriptorsFor(context.size()),
      absl::StrFormat("a gloo group of %d ranks", context.size())));
  TANDEM_ASSIGN_OR_RETURN(const std::string address,
                          AddressFor(context, std::move(options)));
  TANDEM_ASSIGN_OR_RETURN(
      auto detector, FailureDetector::Connect(context, address, event_count));
  std::unique_ptr<Network> network(
      new Network(std::move(detector), context.rank()));
  TANDEM_RETURN_IF_ERROR(RunOn(*network->collective_thread_, [&] {
                           return network->Start(context, address);
                         }).Wait());
  return network;
}

Network::Network(std::unique_ptr<FailureDetector> detector, int rank)
    : detector_(std::move(detector)),
      rank_(rank),
      all_ranks_(detector_->members().size()),
      collective_thread_(1),
      link_threads_(static_cast<int>(2 * all_ranks_.size())) {
  std::iota(all_ranks_.begin(), all_ranks_.end(), 0);
}

absl::Status Network::Start(BackendContext& context,
                            const std::string& address) {
  // One thread connects, and Gloo starts one of its own.
  TANDEM_RETURN_IF_ERROR(CheckMemoryForThreads(2, "Gloo"));
  TANDEM_ASSIGN_OR_RETURN(transport_,
                          Transport::Connect(context, address, *detector_));
  collectives_.emplace(*transport_, rank_, context.size());
  links_.emplace(*transport_, *link_threads_, doorbell(), context.size());
  matcher_.emplace(*links_, rank_, context.size());
  for (const int peer : all_ranks_) {
    if (peer != rank_) {
      transport_->Send(peer, Transport::Slot::kGoodbye, {});  // See Flush.
    }
  }
  return absl::OkStatus();
}

void Network::Begin(Operation& operation) {
  if (!IsCollective(operation.kind())) {
    ++pending_;
    return matcher_->Begin(operation);
  }
  detector_->SetLastCollective(operation.signature);
  Run([this, &operation] {
    TANDEM_RETURN_IF_ERROR(collectives_->Agree(operation));
    return collectives_->Complete(operation, all_ranks_);
  });
}

void Network::BeginAgreement(const Operation& operation,
                             bool (*flag)(const Operation&)) {
  detector_->SetLastCollective(operation.signature);
  Run([this, &operation, flag] {
    return collectives_->Agree(operation, flag(operation));
  });
}

void Network::BeginAmong(const Operation& operation, std::vector<int> ranks) {
  Run([this, &operation, ranks = std::move(ranks)] {
    return collectives_->Complete(operation, ranks);
  });
}

void Network::Run(absl::AnyInvocable<absl::Status()> collective) {
  ++pending_;
  collective_ended_.store(false);
  collective_thread_->Execute([this,
                               collective = std::move(collective)]() mutable {
    collective_status_ = NameThisRank(CatchExceptions(std::ref(collective)));
    collective_ended_.store(true);
    doorbell().NotifyAll();
  });
}

absl::StatusOr<Progress> Network::Advance(Operation& operation) {
  absl::StatusOr<Progress> progress = IsCollective(operation.kind())
                                          ? AdvanceCollective(operation)
                                          : matcher_->Advance(operation);
  if (progress.ok() && *progress == Progress::kDone) --pending_;
  return progress;
}

absl::StatusOr<Progress> Network::AdvanceCollective(
    const Operation& operation) {
  // A broken connection is for CheckPeers to explain.
  if (!collective_ended_.load() || absl::IsUnavailable(collective_status_)) {
    return Progress::kStalled;
  }
  TANDEM_RETURN_IF_ERROR(collective_status_);
  last_finished_ = operation.signature;
  return Progress::kDone;
}

absl::Status Network::CheckPeers() {
  if (transport_ == nullptr || pending_ == 0) return detector_->failure();
  TANDEM_RETURN_IF_ERROR(CheckAwaitedPeers());
  const bool all_have_begun =
      !collective_ended_.load() && collectives_->has_agreed();
  // Otherwise this rank may be waiting for a healthy peer, and so never get to
  // a wait for the dead one.
  return all_have_begun ? absl::OkStatus() : detector_->OverdueDeath();
}

// That a peer has left counts only once a wait for it has failed. Until then a
// thread here may still be taking what it sent.
absl::Status Network::CheckAwaitedPeers() {
  if (transport_ == nullptr) return detector_->failure();
  TANDEM_RETURN_IF_ERROR(detector_->reported_failure());
  transport_->Abandon([&](int peer) { return detector_->HasLeft(peer); });
  TANDEM_RETURN_IF_ERROR(NameThisRank(links_->error()));
  const std::optional<int> lost =
      collective_ended_.load() && absl::IsUnavailable(collective_status_)
          ? collectives_->awaited_peer()
          : matcher_->FindLostPeer();
  return lost ? Explain(*lost) : absl::OkStatus();
}

// A peer says why before it drops its connections, but on another socket.
absl::Status Network::Explain(int lost_peer) {
  constexpr absl::Duration kExplanationTimeout = absl::Milliseconds(500);
  const Member& peer = detector_->members()[lost_peer];
  if (detector_->HasLeft(lost_peer)) {
    return detector_->ExplainLeaving(lost_peer);
  }
  if (absl::IsResourceExhausted(transport_->ErrorOf(lost_peer))) {
    return NameThisRank(transport_->ErrorOf(lost_peer));
  }
  if (!explanation_deadline_) {
    explanation_deadline_ = Deadline::After(kExplanationTimeout);
  }
  if (!explanation_deadline_->Expired()) return absl::OkStatus();
  return Blame(Unavailable("the connection to %s broke: %s", peer.Describe(),
                           transport_->ErrorOf(lost_peer).message()),
               {lost_peer});
}

absl::Status Network::NameThisRank(const absl::Status& status) const {
  if (!absl::IsResourceExhausted(status)) return status;
  return Annotate(status, detector_->members()[rank_].Describe());
}

absl::Status Network::BlameStragglers(const Operation& operation) {
  const bool all_have_begun =
      IsCollective(operation.kind()) && collectives_->has_agreed();
  return detector_->BlameStragglers(
      operation, all_have_begun ? operation.signature : last_finished_);
}

void Network::Fail(const absl::Status& cause) {
  detector_->ReportFailure(cause);
  Disconnect();
}

void Network::Close() {
  if (transport_ != nullptr) Flush();
  detector_->ReportClose();
  Disconnect();
}

// A send is done when the kernel has it, and Gloo closes by a reset, which
// discards what the kernel has. A peer answers this receive only after it has
// read all that came before, and needs none of its own threads but Gloo's.
void Network::Flush() {
  const Future<> flushed = RunOn(*collective_thread_, [this] {
    std::vector<Transport::Ticket> tickets;
    for (const int peer : all_ranks_) {
      if (peer != rank_) {
        tickets.push_back(
            transport_->Receive(peer, Transport::Slot::kGoodbye, {}));
      }
    }
    for (const Transport::Ticket ticket : tickets) transport_->Await(ticket);
  });
  const Deadline deadline = Deadline::After(absl::Seconds(10));
  while (!flushed.WaitFor(absl::Milliseconds(50)) && !deadline.Expired() &&
         detector_->reported_failure().ok()) {
    transport_->Abandon([&](int peer) { return detector_->HasLeft(peer); });
  }
}

void Network::Disconnect() {
  if (transport_ != nullptr) transport_->Interrupt();
  collective_thread_.reset();
  link_threads_.reset();
  transport_.reset();
}

}  // namespace tandem::c10d::gloo
