#include "tandem/c10d/rendezvous/liveness_sockets.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/network.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// The limit on a name lookup or a TCP connection. It is short because creation
// works without them.
constexpr absl::Duration kLivenessTimeout = absl::Milliseconds(250);

// How many characters of the attempt's id are in a local socket's name, which
// anyone on the host can list. The rest stay secret.
constexpr size_t kPublicIdLength = 12;

Deadline NoWait() { return Deadline::After(absl::ZeroDuration()); }

}  // namespace

absl::Status LivenessSockets::ListenLocally() {
  TANDEM_ASSIGN_OR_RETURN(local_listener_, ListenLocal(LocalName(rank_)));
  return absl::OkStatus();
}

absl::StatusOr<bool> LivenessSockets::IsOnThisHost(int rank) const {
  return HasLocalListener(LocalName(rank));
}

std::string LivenessSockets::ListenOnTcp(const std::string& store_host) {
  for (const std::string& target :
       Resolve(store_host, Deadline::After(kLivenessTimeout))
           .value_or(std::vector<std::string>())) {
    const absl::StatusOr<std::string> address = AddressTowards(target);
    if (!address.ok()) continue;
    absl::StatusOr<TcpListener> listener = ListenTcp(*address);
    if (!listener.ok()) continue;
    tcp_listener_ = std::move(listener->socket);
    return absl::StrFormat("%s,%d", *address, listener->port);
  }
  return "";
}

absl::StatusOr<bool> LivenessSockets::ConnectLocally() {
  if (rank_ < kWatchedRanks) {
    to_rank_zero_ = ConnectLocal(LocalName(0)).value_or(Fd());
    if (is_connected()) return true;
  }
  return IsOnThisHost(0);
}

void LivenessSockets::ConnectOverTcp(const std::string& endpoint) {
  if (rank_ >= kWatchedRanks) return;
  tcp_endpoint_ = endpoint;
  to_rank_zero_ = ConnectToEndpoint().value_or(Fd());
}

// An error here means that rank 0 has hung up, which FindEndedRank will see.
void LivenessSockets::Introduce() {
  if (!is_connected()) return;
  Send(to_rank_zero_, Greeting(rank_), NoWait()).IgnoreError();
}

std::optional<int> LivenessSockets::FindEndedRank() {
  if (rank_ == 0) return FindEndedCaller();
  return HasRankZeroEnded() ? std::optional(0) : std::nullopt;
}

std::string LivenessSockets::LocalName(int rank) const {
  return absl::StrFormat("tandem/%s/%d", attempt_id_.substr(0, kPublicIdLength),
                         rank);
}

// All greetings have the same length.
std::string LivenessSockets::Greeting(int rank) const {
  return absl::StrFormat("%s%10d", attempt_id_, rank);
}

absl::StatusOr<Fd> LivenessSockets::ConnectToEndpoint() const {
  const std::pair<std::string, std::string> fields =
      absl::StrSplit(tcp_endpoint_, ',');
  int port = 0;
  if (!absl::SimpleAtoi(fields.second, &port)) {
    return InvalidArgument("rank 0 has no endpoint");
  }
  return ConnectTcp(fields.first, port, Deadline::After(kLivenessTimeout));
}

bool LivenessSockets::HasRankZeroEnded() {
  if (!is_connected() || !HasHungUp(to_rank_zero_)) return false;
  if (tcp_endpoint_.empty()) return true;
  // A proxy that cannot reach rank 0 also accepts and then hangs up. Unlike a
  // process that has ended, it accepts again.
  return absl::IsUnavailable(ConnectToEndpoint().status());
}

std::optional<int> LivenessSockets::FindEndedCaller() {
  const auto accept_all = [&](const Fd& listener, auto accept) {
    // The bound leaves room for as many strangers as there are ranks.
    while (listener.is_open() && std::ssize(callers_) < 2 * kWatchedRanks) {
      absl::StatusOr<Fd> socket = accept(listener, NoWait());
      if (!socket.ok()) return;
      callers_.push_back({*std::move(socket)});
    }
  };
  // Watching is optional, so it leaves the descriptors that the store and the
  // backend may need: up to four for each rank, and a few besides.
  const int needed = 4 * size_ + 16 + std::min(size_, kWatchedRanks);
  if (CheckDescriptorsAvailable(needed, "").ok()) {
    accept_all(local_listener_, AcceptLocal);
    accept_all(tcp_listener_, AcceptTcp);
  }

  const size_t length = Greeting(0).size();
  for (Caller& caller : callers_) {
    // Check before reading, so that all a dead rank has sent is read.
    const bool has_hung_up = HasHungUp(caller.socket);
    std::string rest(length - caller.greeting.size(), '\0');
    if (!rest.empty()) {
      caller.greeting.append(
          rest, 0,
          ReceiveSome(caller.socket, absl::MakeSpan(rest), NoWait())
              .value_or(0));
    }
    if (!has_hung_up) continue;
    int rank = 0;
    if (caller.greeting.starts_with(attempt_id_) &&
        absl::SimpleAtoi(caller.greeting.substr(attempt_id_.size()), &rank) &&
        rank > 0 && rank < kWatchedRanks) {
      return rank;
    }
    caller.socket = Fd();
  }
  std::erase_if(callers_,
                [](const Caller& caller) { return !caller.socket.is_open(); });
  return std::nullopt;
}

}  // namespace tandem::c10d
