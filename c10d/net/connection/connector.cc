#include "tandem/c10d/net/connection/connector.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "tandem/core/os/keepalive.h"
#include "tandem/core/os/network.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

// How long a call may take to reach the peer's kernel. The peer listens
// already, so a longer silence means that packets do not get there.
constexpr absl::Duration kConnectTimeout = absl::Seconds(30);

// How long a caller has to send its Hello, and how many may be at it at once.
// A member that is dropped for either reason calls again.
constexpr absl::Duration kHelloTimeout = absl::Seconds(10);
constexpr size_t kMaxCallers = 64;

// The longest pause before a call or an accept is tried again.
constexpr absl::Duration kLongestPause = absl::Milliseconds(100);

// ConnectAll leaves it to the higher rank of each pair to call. At this
// interval it calls one that has not, which is refused at once if that rank has
// died.
constexpr absl::Duration kWaitForCall = absl::Milliseconds(100);

constexpr std::string_view kNotAccepted = "it does not accept the connection";

// How many dropped callers are logged, so that a scan cannot fill the log.
constexpr int kMaxLoggedStrangers = 10;

// Returns when a call that starts now gives up. It must ride out any outage
// that the existing connections do.
Deadline CallDeadline() {
  return Deadline::After(
      std::max(kConnectTimeout, absl::Seconds(SilentSeconds())));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Connector>> Connector::Create(
    BackendContext& context, const Options& options) {
  TANDEM_RETURN_IF_ERROR(CheckSilentSeconds());
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  std::unique_ptr<Connector> connector(new Connector(context.rank(), members));
  Listing own = {.secret = UniqueId(),
                 .address = options.address,
                 .backend = options.backend};
  if (!options.address.empty()) {
    TANDEM_ASSIGN_OR_RETURN(TcpListener listener, ListenTcp(options.address));
    connector->tcp_listener_ = std::move(listener.socket);
    own.port = listener.port;
  }
  if (options.uses_local_sockets) {
    // Anyone on the host can list the name, so it is not the secret.
    own.local_name = "tandem/" + UniqueId();
    TANDEM_ASSIGN_OR_RETURN(connector->local_listener_,
                            ListenLocal(own.local_name));
  }
  TANDEM_ASSIGN_OR_RETURN(connector->loop_, EventLoop::Start(options.loop));
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> records,
                          context.Exchange(own.Serialize()));
  TANDEM_RETURN_IF_ERROR(connector->ReadListings(records));
  for (const bool is_local : {false, true}) {
    TANDEM_RETURN_IF_ERROR(connector->AwaitCaller(is_local));
  }
  return connector;
}

absl::Status Connector::ReadListings(absl::Span<const std::string> records) {
  for (const std::string& record : records) {
    const Member& member = members_[listings_.size()];
    absl::StatusOr<Listing> listing = Listing::Parse(record);
    if (!listing.ok()) {
      return Blame({listing.status().code(),
                    absl::StrFormat("%s %s", member.Describe(),
                                    listing.status().message())},
                   {member.rank});
    }
    listings_.push_back(*std::move(listing));
    if (listings_.back().backend != listings_[0].backend) {
      return Blame(
          FailedPrecondition(
              "ranks disagree on the backend: %s has %s, and %s has %s",
              members_[0].Describe(), listings_[0].backend, member.Describe(),
              listings_.back().backend),
          {member.rank});
    }
  }
  const std::string& own = listings_[rank_].address;
  for (int peer = 0; peer < std::ssize(listings_); ++peer) {
    const std::string& other = listings_[peer].address;
    if (!IsLocal(peer) && IsIpv6(other) != IsIpv6(own)) {
      return Blame(Unavailable("cannot reach %s: it has %s and this rank %s, "
                               "and IPv4 does not mix with IPv6",
                               members_[peer].Describe(), other, own),
                   {members_[peer].rank});
    }
  }
  return absl::OkStatus();
}

bool Connector::IsLocal(int peer) const {
  return !listings_[rank_].local_name.empty() &&
         !listings_[peer].local_name.empty() &&
         members_[peer].IsLocalTo(members_[rank_]);
}

void Connector::Serve(Channel channel, Handler handler) {
  loop_->Post([this, channel, handler = std::move(handler)]() mutable {
    handlers_[static_cast<size_t>(channel)] = std::move(handler);
    for (auto& [key, socket] : std::exchange(unclaimed_, {})) {
      Deliver(key, std::move(socket));
    }
  });
}

void Connector::Connect(int peer, Channel channel) {
  loop_->Post([this, key = Key(peer, channel)] {
    const Call call = {BackOff(absl::Milliseconds(1), kLongestPause),
                       CallDeadline()};
    if (!settled_.contains(key) && calls_.emplace(key, call).second) Dial(key);
  });
}

absl::Status Connector::ConnectAll(absl::Span<const int> peers, Channel channel,
                                   Deadline deadline) {
  is_forming_.store(true);
  const absl::Cleanup end_forming = [this] { is_forming_.store(false); };
  for (const int peer : peers) {
    if (peer < rank_) Connect(peer, channel);
  }
  Deadline next_call = Deadline::After(kWaitForCall);
  size_t calls = 0;
  while (true) {
    const EventCount::Ticket ticket = changed_.PrepareWait();
    std::vector<int> missing;
    {
      const MutexLock lock(mutex_);
      TANDEM_RETURN_IF_ERROR(accept_error_);
      for (const int peer : peers) {
        const auto found = delivered_.find(Key(peer, channel));
        if (found == delivered_.end()) {
          missing.push_back(peer);
        } else if (absl::IsDeadlineExceeded(found->second)) {
          // Creation keeps that code for its own deadline.
          return Blame(absl::UnavailableError(found->second.message()),
                       RanksAtFault(found->second));
        } else {
          TANDEM_RETURN_IF_ERROR(found->second);
        }
      }
    }
    if (missing.empty()) return absl::OkStatus();
    if (deadline.Expired()) {
      for (int& peer : missing) peer = members_[peer].rank;
      std::ranges::sort(missing);
      return Blame(DeadlineExceeded("%s did not connect in time",
                                    DescribeRanks(missing)),
                   missing);
    }
    if (next_call.Expired()) {
      Connect(missing[calls++ % missing.size()], channel);
      next_call = Deadline::After(kWaitForCall);
    }
    changed_.Wait(ticket, std::min(deadline, next_call));
  }
}

absl::Status Connector::accept_error() const {
  const MutexLock lock(mutex_);
  return accept_error_;
}

void Connector::Stop() {
  if (loop_ != nullptr) loop_->Stop();
  tcp_listener_ = Fd();
  local_listener_ = Fd();
  handshakes_.clear();
  unclaimed_.clear();
}

void Connector::Dial(Key key) {
  // The peer's own call may have got through during the pause.
  if (settled_.contains(key)) return;
  const Listing& listing = listings_[key.first];
  const bool is_local = IsLocal(key.first);
  absl::StatusOr<Fd> socket =
      is_local ? ConnectLocal(listing.local_name)
               : StartConnectingTcp(listing.address, listing.port);
  if (socket.ok()) return BeginHandshake(*std::move(socket), key);
  const absl::Status& error = socket.status();
  if (!absl::IsUnavailable(error)) {
    return FailCall(key, error.code(), MessageOf(error));
  }
  // TCP is never refused this early, so its error is that there is no route.
  if (!is_local) return OnUnreachable(key, MessageOf(error));
  // A local socket also fails if its backlog is full.
  if (MessageOf(error).ends_with(std::strerror(EAGAIN))) {
    return Redial(key, kNotAccepted);
  }
  FailCall(key, error.code(), MessageOf(error));
}

void Connector::OnUnreachable(Key key, std::string_view reason) {
  if (!is_forming_.load()) return Redial(key, reason);
  FailCall(key, absl::StatusCode::kDeadlineExceeded, reason);
}

void Connector::Redial(Key key, std::string_view reason) {
  const auto call = calls_.find(key);
  if (call == calls_.end()) return;
  if (call->second.deadline.Expired()) {
    return FailCall(key, absl::StatusCode::kDeadlineExceeded, reason);
  }
  loop_->Post([this, key] { Dial(key); }, call->second.back_off.NextPause());
}

void Connector::FailCall(Key key, absl::StatusCode code,
                         std::string_view reason) {
  if (settled_.contains(key)) return;
  const Member& peer = members_[key.first];
  const Listing& listing = listings_[key.first];
  if (code != absl::StatusCode::kUnavailable &&
      code != absl::StatusCode::kDeadlineExceeded) {
    return Deliver(
        key, absl::Status(code, absl::StrFormat("cannot connect to rank %d: %s",
                                                peer.rank, reason)));
  }
  const bool is_misplaced = !IsLocal(key.first) &&
                            IsLoopback(listing.address) &&
                            !peer.IsLocalTo(members_[rank_]);
  const char* const hint =
      is_misplaced
          ? " (that is a loopback address on another host: check the "
            "network options, TANDEM_SOCKET_IFNAME and GLOO_SOCKET_IFNAME)"
          : "";
  const std::string place =
      IsLocal(key.first) ? "" : HostPort(listing.address, listing.port) + ": ";
  Deliver(key,
          Blame({code, absl::StrFormat("cannot reach %s: %s%s%s",
                                       peer.Describe(), place, reason, hint)},
                {peer.rank}));
}

absl::Status Connector::AwaitCaller(bool is_local) {
  const Fd& listener = is_local ? local_listener_ : tcp_listener_;
  if (!listener.is_open()) return absl::OkStatus();
  return loop_->Watch(listener.get(), EPOLLIN | EPOLLONESHOT,
                      [this, is_local] { Accept(is_local); });
}

void Connector::Accept(bool is_local) {
  const Deadline now = Deadline::After(absl::ZeroDuration());
  absl::StatusOr<Fd> socket = is_local ? AcceptLocal(local_listener_, now)
                                       : AcceptTcp(tcp_listener_, now);
  const bool is_short =
      absl::IsResourceExhausted(socket.status()) &&
      !DropOldestCaller("it sent no greeting, and descriptors have run out");
  {
    const MutexLock lock(mutex_);
    accept_error_ = is_short
                        ? Annotate(socket.status(), members_[rank_].Describe())
                        : absl::OkStatus();
  }
  if (is_short) {
    changed_.NotifyAll();
    return loop_->Post([this, is_local] { Accept(is_local); }, kLongestPause);
  }
  // The listener is in epoll already, so this cannot fail.
  AwaitCaller(is_local).IgnoreError();
  if (socket.ok()) BeginHandshake(*std::move(socket), std::nullopt);
}

bool Connector::DropOldestCaller(std::string_view reason) {
  const auto oldest = std::ranges::find_if(
      handshakes_, [](const auto& entry) { return !entry.second.callee; });
  if (oldest == handshakes_.end()) return false;
  TakeHandshake(oldest->first);
  LogStranger(reason);
  return true;
}

void Connector::BeginHandshake(Fd socket, std::optional<Key> callee) {
  const uint64_t id = next_handshake_id_++;
  const int fd = socket.get();
  handshakes_.emplace(id, Handshake{std::move(socket), callee});
  num_callers_ += callee ? 0 : 1;
  // A member's Hello is usually there already.
  ContinueHandshake(id);
  if (!handshakes_.contains(id)) return;
  if (!loop_
           ->Watch(fd, EPOLLIN | EPOLLOUT | EPOLLET,
                   [this, id] { ContinueHandshake(id); })
           .ok()) {
    return AbandonHandshake(TakeHandshake(id), ENOMEM);
  }
  const auto give_up = [this, id] {
    // A callee whose kernel has taken the Hello may be stopped, and not lost.
    const auto found = handshakes_.find(id);
    if (found == handshakes_.end() || found->second.has_sent) return;
    AbandonHandshake(TakeHandshake(id), ETIMEDOUT);
  };
  loop_->Post(give_up, callee ? kConnectTimeout : kHelloTimeout);
  if (num_callers_ > kMaxCallers) {
    DropOldestCaller("it sent no greeting, and too many others are waiting");
  }
}

void Connector::ContinueHandshake(uint64_t id) {
  const auto found = handshakes_.find(id);
  if (found == handshakes_.end()) return;
  Handshake& handshake = found->second;
  if (handshake.callee && !handshake.has_sent) {
    const int error = SendHello(handshake.socket, *handshake.callee);
    if (error == EAGAIN) return;  // It is still connecting.
    if (error != 0) return AbandonHandshake(TakeHandshake(id), error);
    handshake.has_sent = true;
  }
  // Read no further than the Hello. The rest is for the channel's handler.
  while (handshake.received_bytes < sizeof(Hello)) {
    const ssize_t count = recv(
        handshake.socket.get(),
        reinterpret_cast<char*>(&handshake.received) + handshake.received_bytes,
        sizeof(Hello) - handshake.received_bytes, 0);
    const int error = count < 0 ? errno : 0;
    if (error == EAGAIN) return;
    if (count <= 0) return AbandonHandshake(TakeHandshake(id), error);
    handshake.received_bytes += count;
  }
  FinishHandshake(TakeHandshake(id));
}

Connector::Handshake Connector::TakeHandshake(uint64_t id) {
  Handshake handshake = std::move(handshakes_.extract(id).mapped());
  loop_->Forget(handshake.socket.get());
  num_callers_ -= handshake.callee ? 0 : 1;
  return handshake;
}

void Connector::FinishHandshake(Handshake handshake) {
  const Hello& hello = handshake.received;
  const Key key = {hello.from, hello.channel};
  const absl::Status check =
      hello.Check(listings_[rank_].secret, rank_, std::ssize(members_));
  if (handshake.callee) {
    if (!check.ok() || key != *handshake.callee) {
      return FailCall(*handshake.callee, absl::StatusCode::kUnavailable,
                      "another program has its port");
    }
    if (!settled_.contains(key)) Deliver(key, std::move(handshake.socket));
    return;
  }
  if (!check.ok()) return LogStranger(MessageOf(check));
  // If both ranks have called, the peer accepts this rank's call instead.
  const bool own_call_wins = rank_ > hello.from && calls_.contains(key);
  if (!settled_.contains(key) && !own_call_wins &&
      SendHello(handshake.socket, key) == 0) {
    Deliver(key, std::move(handshake.socket));
  }
}

void Connector::AbandonHandshake(const Handshake& handshake, int error_number) {
  if (!handshake.callee) {
    return LogStranger(error_number == 0 ? "it hung up without a greeting"
                                         : std::strerror(error_number));
  }
  switch (error_number) {
    case 0:
    case ECONNRESET:
    case EPIPE:
      // The peer has dropped the call or died, which the next call will tell.
      // If its kernel had taken the Hello, the wait so far was for a process
      // that was stopped.
      if (const auto call = calls_.find(*handshake.callee);
          call != calls_.end() && handshake.has_sent &&
          call->second.deadline.Expired() &&
          !std::exchange(call->second.was_renewed, true)) {
        call->second.deadline = CallDeadline();
      }
      return Redial(*handshake.callee, kNotAccepted);
    case ECONNREFUSED:
      return FailCall(*handshake.callee, absl::StatusCode::kUnavailable,
                      std::strerror(error_number));
    case ENOMEM:
    case ENOBUFS:
      return FailCall(*handshake.callee, absl::StatusCode::kResourceExhausted,
                      std::strerror(error_number));
    default:
      return OnUnreachable(*handshake.callee, std::strerror(error_number));
  }
}

int Connector::SendHello(const Fd& socket, Key key) const {
  const Hello hello =
      Hello::Make(listings_[key.first].secret, key.second, rank_, key.first);
  // A new socket takes so few bytes whole, or not at all.
  return send(socket.get(), &hello, sizeof(hello), MSG_NOSIGNAL) < 0 ? errno
                                                                     : 0;
}

void Connector::LogStranger(std::string_view reason) {
  if (num_strangers_ == kMaxLoggedStrangers) return;
  ++num_strangers_;
  absl::FPrintF(stderr, "tandem: %s dropped a connection: %s%s\n",
                members_[rank_].Describe(), reason,
                num_strangers_ < kMaxLoggedStrangers
                    ? ""
                    : " (no more of these will be logged)");
}

void Connector::Deliver(Key key, absl::StatusOr<Fd> socket) {
  settled_.insert(key);
  calls_.erase(key);
  const Handler& handler = handlers_[static_cast<size_t>(key.second)];
  if (!handler) {
    unclaimed_.emplace_back(key, std::move(socket));
    return;
  }
  absl::Status outcome = socket.status();
  handler(key.first, std::move(socket));
  {
    const MutexLock lock(mutex_);
    delivered_.emplace(key, std::move(outcome));
  }
  changed_.NotifyAll();
}

}  // namespace tandem::c10d::net
