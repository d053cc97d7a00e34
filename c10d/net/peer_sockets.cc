#include "tandem/c10d/net/peer_sockets.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/core/os/network.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

std::pair<std::string, std::string> SplitAtSpace(const std::string& text) {
  return absl::StrSplit(text, absl::MaxSplits(' ', 1));
}

// What a caller sends first. All greetings to one rank have the same length.
std::string Greeting(const std::string& secret, int rank) {
  return absl::StrFormat("%s %10d", secret, rank);
}

struct Medium {
  std::string endpoint;  // Where this rank listens.
  absl::FunctionRef<absl::StatusOr<Fd>(const std::string& endpoint)> connect;
  absl::FunctionRef<absl::StatusOr<Fd>()> accept;
  absl::Duration max_delay;  // Of a greeting that has been sent.
};

absl::StatusOr<std::vector<Fd>> ConnectPeers(BackendContext& context,
                                             const PeerFilter& filter,
                                             const Medium& medium) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  const std::string secret = UniqueId();
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> invitations,
                          context.Exchange(secret + " " + medium.endpoint));
  std::vector<Fd> sockets(context.size());
  const auto is_wanted = [&](int peer) { return !filter || filter(peer); };

  // Calls to the lower ranks wait in their backlogs.
  for (int peer = 0; peer < context.rank(); ++peer) {
    if (!is_wanted(peer)) continue;
    const auto [peers_secret, endpoint] = SplitAtSpace(invitations[peer]);
    absl::StatusOr<Fd> socket = medium.connect(endpoint);
    absl::Status status =
        socket.ok() ? Send(*socket, Greeting(peers_secret, context.rank()),
                           context.deadline())
                    : socket.status();
    if (absl::IsResourceExhausted(status)) return status;
    if (!status.ok()) {
      return Blame(Unavailable("cannot reach %s: %s", members[peer].Describe(),
                               status.message()),
                   {members[peer].rank});
    }
    sockets[peer] = *std::move(socket);
  }

  // After this every greeting is on its way, so a connection without one is a
  // stranger's and need not be waited for.
  TANDEM_RETURN_IF_ERROR(context.Exchange("").status());
  int missing = 0;
  for (int peer = context.rank() + 1; peer < context.size(); ++peer) {
    missing += is_wanted(peer) ? 1 : 0;
  }
  while (missing > 0) {
    TANDEM_ASSIGN_OR_RETURN(Fd socket, medium.accept());
    std::string greeting = Greeting(secret, 0);
    const Deadline deadline =
        std::min(Deadline::After(medium.max_delay), context.deadline());
    if (!Receive(socket, absl::MakeSpan(greeting), deadline).ok()) continue;
    const int peer = ParseGreeting(greeting, secret).value_or(-1);
    if (peer > context.rank() && peer < context.size() && is_wanted(peer) &&
        !sockets[peer].is_open()) {
      sockets[peer] = std::move(socket);
      --missing;
    }
  }
  return sockets;
}

// The first of the host's addresses that `use` accepts.
absl::StatusOr<std::string> FirstUsable(
    const std::string& host, Deadline deadline,
    absl::FunctionRef<absl::StatusOr<std::string>(const std::string&)> use) {
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                          Resolve(host, deadline));
  absl::StatusOr<std::string> chosen;
  for (const std::string& address : addresses) {
    chosen = use(address);
    if (chosen.ok()) break;
  }
  return chosen;
}

absl::StatusOr<std::string> IfOwn(const std::string& address) {
  if (address == "0.0.0.0" || address == "::") {
    return InvalidArgument("peers cannot connect to the address %s", address);
  }
  TANDEM_RETURN_IF_ERROR(ListenTcp(address).status());
  return address;
}

}  // namespace

std::optional<int> ParseGreeting(const std::string& greeting,
                                 const std::string& secret) {
  int rank = 0;
  if (!greeting.starts_with(secret) ||
      !absl::SimpleAtoi(greeting.substr(secret.size()), &rank)) {
    return std::nullopt;
  }
  return rank;
}

absl::StatusOr<std::string> ChooseAddress(BackendContext& context,
                                          const NetworkOptions& options) {
  const bool has_interface =
      !absl::StripAsciiWhitespace(options.interface).empty();
  if (has_interface && !options.address.empty()) {
    return InvalidArgument("give an interface or an address, not both");
  }
  if (has_interface) return AddressOfInterface(options.interface);
  if (!options.address.empty()) {
    return FirstUsable(options.address, context.deadline(), IfOwn);
  }

  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  if (AreOnOneHost(members)) return "127.0.0.1";
  const std::optional<std::string> store_host = context.store_host();
  absl::StatusOr<std::string> address =
      store_host ? FirstUsable(*store_host, context.deadline(), AddressTowards)
                 : FirstUsable(members[context.rank()].host, context.deadline(),
                               IfOwn);
  if (address.ok() && !IsLoopback(*address)) return address;
  if (absl::IsResourceExhausted(address.status())) return address;
  return FailedPrecondition(
      "the ranks are on several hosts, and this one's address is unknown (%s); "
      "name an interface "
      "or an address in the backend's options or, for Gloo, in "
      "GLOO_SOCKET_IFNAME",
      address.ok() ? "found only " + *address : MessageOf(address.status()));
}

absl::StatusOr<std::vector<Fd>> ConnectPeersLocally(BackendContext& context,
                                                    const PeerFilter& filter) {
  // Anyone on the host can list the name, so it does not double as the secret.
  const std::string name = "tandem/" + UniqueId();
  TANDEM_ASSIGN_OR_RETURN(const Fd listener, ListenLocal(name));
  return ConnectPeers(
      context, filter,
      {name, [](const std::string& endpoint) { return ConnectLocal(endpoint); },
       [&] { return AcceptLocal(listener, context.deadline()); },
       absl::ZeroDuration()});
}

absl::StatusOr<std::vector<Fd>> ConnectPeersOverTcp(BackendContext& context,
                                                    const std::string& address,
                                                    const PeerFilter& filter) {
  TANDEM_ASSIGN_OR_RETURN(const TcpListener listener, ListenTcp(address));
  const auto connect = [&](const std::string& endpoint) -> absl::StatusOr<Fd> {
    const auto [peers_address, port_text] = SplitAtSpace(endpoint);
    int port = 0;
    if (!absl::SimpleAtoi(port_text, &port)) {
      return DataLoss("its address is damaged");
    }
    if (IsIpv6(peers_address) != IsIpv6(address)) {
      return InvalidArgument(
          "it has %s and this rank %s, and IPv4 does not mix with IPv6",
          peers_address, address);
    }
    // It listens already, so a long silence means that packets do not get
    // there.
    constexpr absl::Duration kConnectTimeout = absl::Seconds(30);
    absl::StatusOr<Fd> socket = ConnectTcp(
        peers_address, port,
        std::min(context.deadline(), Deadline::After(kConnectTimeout)));
    TANDEM_RETURN_IF_ERROR(
        Annotate(socket.status(), HostPort(peers_address, port)));
    return socket;
  };
  return ConnectPeers(
      context, filter,
      {absl::StrFormat("%s %d", address, listener.port), connect,
       [&] { return AcceptTcp(listener.socket, context.deadline()); },
       absl::Seconds(5)});
}

}  // namespace tandem::c10d
