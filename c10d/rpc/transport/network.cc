#include "tandem/c10d/rpc/transport/network.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/os/keepalive.h"
#include "tandem/core/os/limits.h"

namespace tandem::c10d::rpc::internal {
namespace {

using tandem::internal::DeferUserCode;

// How long the connected link to a lost peer gets to end by itself.
constexpr absl::Duration kDrainTime = absl::Seconds(5);

// How long news gets to explain why a peer no longer listens.
constexpr absl::Duration kNewsTime = absl::Seconds(1);

// The pause before something that lacked a resource is tried again.
constexpr absl::Duration kRetryPause = absl::Milliseconds(100);

// Returns the size of a pool in a job of `workers`. A pool takes memory only as
// it is used, but address space at once. So it is as large as the limits allow,
// if two pools come to be mapped for each worker.
size_t PoolBytes(size_t workers) {
  const size_t affordable = std::min(
      {UsableMemoryBytes(), MaxFileBytes(), AddressBudget() / (2 * workers)});
  return std::max<size_t>(RoundDown(affordable, allocator::kHostPageSize), 1);
}

}  // namespace

class Network::DispatchScope {
 public:
  explicit DispatchScope(Network& network)
      : lock_(network.dispatch_mutex_), defer_(network.callbacks_) {}

 private:
  const MutexLock lock_;
  const DeferUserCode defer_;
};

Network::Network(Roster& roster, const Allocator& heap, Listener& listener,
                 Executor& callbacks)
    : connector_(std::move(roster.connector)),
      listener_(listener),
      callbacks_(callbacks),
      links_(roster.members.size()),
      has_ended_(links_.size()) {
  const Link::Options options = {roster.max_message_bytes,
                                 PoolBytes(links_.size()), heap};
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    if (peer == roster.rank) continue;
    links_[peer] = std::make_shared<Link>(
        *connector_, peer, options,
        [this, peer] { ServeLink(peer, /*is_polling=*/false); });
  }
}

void Network::Start() {
  connector_->Serve(net::Channel::kRpc,
                    [this](int peer, absl::StatusOr<Fd> socket) {
                      const DispatchScope scope(*this);
                      OnConnected(peer, std::move(socket));
                    });
  Wake();
}

bool Network::HasLinksInUse() const {
  return std::ranges::any_of(links_, [](const std::shared_ptr<Link>& each) {
    return each != nullptr && (each->state() == Link::State::kConnecting ||
                               each->state() == Link::State::kConnected);
  });
}

uint64_t Network::RequestConfirmation() {
  const MutexLock lock(mutex_);
  const uint64_t ticket = ++last_ticket_;
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    if (links_[peer] != nullptr && links_[peer]->TakeNeedsConfirmation()) {
      unconfirmed_.emplace(ticket, peer);
      links_[peer]->Send({Kind::kConfirm, ticket});
    }
  }
  return ticket;
}

std::vector<int> Network::Unconfirmed(uint64_t ticket) const {
  std::set<int> peers;
  const MutexLock lock(mutex_);
  for (const auto& [asked, peer] : unconfirmed_) {
    if (asked <= ticket) peers.insert(peer);
  }
  return {peers.begin(), peers.end()};
}

void Network::Disconnect(int peer, const absl::Status& why) {
  Post([=, this] {
    if (links_[peer]->state() != Link::State::kConnected) {
      return EndLink(peer, why);
    }
    Post([=, this] { EndLink(peer, why); }, kDrainTime);
  });
}

void Network::Poll(int peer, absl::FunctionRef<bool()> is_over) {
  if (peer < 0 || links_[peer] == nullptr) return;
  links_[peer]->Poll(is_over, [&] { ServeLink(peer, /*is_polling=*/true); });
}

void Network::Post(Task task, absl::Duration delay) {
  auto run = [this, task = std::move(task)]() mutable {
    const DispatchScope scope(*this);
    tandem::internal::RunIgnoringExceptions(std::move(task));
  };
  connector_->loop().Post(std::move(run), delay);
}

void Network::Wake() {
  Post([this] { RunTimer(); });
}

void Network::Stop() {
  connector_->Stop();
  const DispatchScope scope(*this);
  for (const std::shared_ptr<Link>& each : links_) {
    if (each != nullptr) each->Close();
  }
}

void Network::OnConnected(int peer, absl::StatusOr<Fd> socket) {
  if (has_ended_[peer]) return;
  const bool is_local = connector_->IsLocal(peer);
  const absl::Status& error = socket.status();
  if (socket.ok()) {
    const absl::Status status = CatchExceptions(
        [&] { return links_[peer]->Attach(*std::move(socket)); });
    if (!status.ok()) return EndLink(peer, status);
    if (is_local) return;
    if (tcp_peers_.empty()) {
      Post([this] { CheckAcknowledgements(); }, kAcknowledgementInterval);
    }
    tcp_peers_.insert(peer);
  } else if (absl::IsUnavailable(error)) {
    links_[peer]->Close();
    Post([this, peer, error] { EndLink(peer, error); }, kNewsTime);
    listener_.OnRefused(peer);
  } else if (absl::IsResourceExhausted(error) ||
             (is_local && absl::IsDeadlineExceeded(error))) {
    // The peer is not lost. A local one that listens and does not accept is
    // stopped, with a full backlog.
    connector_->AllowRetry(peer, net::Channel::kRpc);
    Post([this, peer] { connector_->Connect(peer, net::Channel::kRpc); },
         kRetryPause);
    if (absl::IsResourceExhausted(error)) {
      listener_.OnCannotConnect(peer, error);
    }
  } else {
    EndLink(peer, error);
  }
}

void Network::ServeLink(int peer, bool is_polling) {
  const DispatchScope scope(*this);
  Link& link = *links_[peer];
  if (link.state() == Link::State::kClosed) return;
  const auto on_frame = [&](Frame frame) {
    return OnFrame(peer, std::move(frame));
  };
  const absl::Status status = CatchExceptions([&] {
    TANDEM_RETURN_IF_ERROR(
        is_polling ? link.ReceiveFromRing(on_frame)
                   : link.Receive(absl::MakeSpan(scratch_), on_frame));
    // Flush afterwards, since Receive may have consumed a wake-up that asks for
    // it.
    link.Flush();
    return absl::OkStatus();
  });
  if (!status.ok()) EndLink(peer, status);
}

absl::Status Network::OnFrame(int from, Frame frame) {
  if (frame.kind == Kind::kConfirm) {
    links_[from]->Send({Kind::kConfirmed, frame.id});
  } else if (frame.kind == Kind::kConfirmed) {
    {
      const MutexLock lock(mutex_);
      unconfirmed_.erase({frame.id, from});
    }
    listener_.OnConfirmed();
  } else {
    return listener_.OnFrame(from, std::move(frame));
  }
  return absl::OkStatus();
}

void Network::EndLink(int peer, const absl::Status& why) {
  if (has_ended_[peer]) return;
  has_ended_[peer] = true;
  {
    // The link closes last, so that the listener can tell a peer why it is cut
    // off. It must close even if the listener runs out of memory.
    const absl::Cleanup close = [&] {
      links_[peer]->Close();
      const MutexLock lock(mutex_);
      std::erase_if(unconfirmed_,
                    [&](const auto& entry) { return entry.second == peer; });
    };
    listener_.OnClosed(peer, why);
  }
  listener_.OnConfirmed();
}

void Network::RunTimer() {
  // If the listener runs out of memory, it is called again after a pause.
  Deadline next = Deadline::After(kRetryPause);
  tandem::internal::RunIgnoringExceptions([&] { next = listener_.OnTimer(); });
  if (next >= (timers_.empty() ? Deadline::Never() : *timers_.begin())) return;
  const auto run = [this, next] {
    timers_.erase(next);
    RunTimer();
  };
  Post(run, next.Remaining());
  timers_.insert(next);
}

void Network::CheckAcknowledgements() {
  for (const int peer : tcp_peers_) {
    if (absl::Status status = links_[peer]->CheckAcknowledged(); !status.ok()) {
      EndLink(peer, status);
    }
  }
  std::erase_if(tcp_peers_, [&](int peer) -> bool { return has_ended_[peer]; });
  if (tcp_peers_.empty()) return;
  Post([this] { CheckAcknowledgements(); }, kAcknowledgementInterval);
}

}  // namespace tandem::c10d::rpc::internal
