#include "tandem/core/os/network.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

struct Endpoint {
  std::string address;
  int port;
};

// Returns the numeric address and the port of an IPv4 or IPv6 `address`.
Endpoint ToEndpoint(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {'0'};
  getnameinfo(address,
              address->sa_family == AF_INET ? sizeof(sockaddr_in)
                                            : sizeof(sockaddr_in6),
              host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::stoi(port.data())};
}

// Returns the address and port to which `socket` is bound.
Endpoint LocalEndpoint(const Fd& socket) {
  sockaddr_storage local = {};
  socklen_t length = sizeof(local);
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&local), &length);
  return ToEndpoint(reinterpret_cast<sockaddr*>(&local));
}

// Makes a nonblocking socket of `type`, and binds or connects it to a numeric
// address. `action` words the error, as in "cannot `action` `address`".
absl::StatusOr<Fd> OpenSocket(const std::string& address, const char* port,
                              int type,
                              int (*bind_or_connect)(int, const sockaddr*,
                                                     socklen_t),
                              const char* action) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                          .ai_socktype = type};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), port, &hints, &found) != 0) {
    return InvalidArgument("\"%s\" is not an IP address", address);
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found,
                                                                 freeaddrinfo);
  Fd opened = NewSocket(found->ai_family, type);
  if (opened.is_open() &&
      bind_or_connect(opened.get(), found->ai_addr, found->ai_addrlen) == 0) {
    return opened;
  }
  const int error = errno;
  return SystemError(absl::StrFormat("cannot %s %s", action, address), error);
}

}  // namespace

absl::StatusOr<TcpListener> ListenTcp(const std::string& address) {
  TANDEM_ASSIGN_OR_RETURN(
      Fd socket, OpenSocket(address, "0", SOCK_STREAM, bind, "listen on"));
  if (listen(socket.get(), SOMAXCONN) != 0) return SystemError("listen");
  const int port = LocalEndpoint(socket).port;
  return TcpListener{std::move(socket), port};
}

absl::StatusOr<Fd> AcceptTcp(const Fd& listener, Deadline deadline) {
  while (true) {
    TANDEM_RETURN_IF_ERROR(AwaitReady(listener.get(), POLLIN, deadline));
    Fd peer = TryAccept(listener);
    if (peer.is_open()) {
      const int on = 1;
      setsockopt(peer.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
      return peer;
    }
    if (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR) {
      return SystemError("accept");
    }
  }
}

absl::StatusOr<Fd> StartConnectingTcp(const std::string& address, int port) {
  const auto start = [](int fd, const sockaddr* target, socklen_t length) {
    const int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    return connect(fd, target, length) == 0 || errno == EINPROGRESS ? 0 : -1;
  };
  return OpenSocket(address, std::to_string(port).c_str(), SOCK_STREAM, start,
                    "connect to");
}

absl::StatusOr<std::string> AddressOfInterface(std::string_view name) {
  std::string wanted(name);
  absl::StripAsciiWhitespace(&wanted);
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return SystemError("getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list,
                                                               freeifaddrs);
  std::set<std::string> usable;
  std::string chosen;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family =
        entry->ifa_addr == nullptr ? 0 : entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    std::string address = ToEndpoint(entry->ifa_addr).address;
    if (address.starts_with("fe80:")) continue;
    usable.insert(entry->ifa_name);
    if (entry->ifa_name != wanted) continue;
    if (family == AF_INET) return address;
    if (chosen.empty()) chosen = std::move(address);
  }
  if (!chosen.empty()) return chosen;
  return InvalidArgument("no interface \"%s\" has an address; these do: %s",
                         wanted, absl::StrJoin(usable, ", "));
}

absl::StatusOr<std::string> AddressTowards(const std::string& address) {
  // Connecting a UDP socket only chooses a route. Any port would do; 9 is that
  // of the discard service.
  TANDEM_ASSIGN_OR_RETURN(
      const Fd socket,
      OpenSocket(address, "9", SOCK_DGRAM, connect, "find a route to"));
  return LocalEndpoint(socket).address;
}

bool IsOnLoopback(const Fd& socket) {
  const auto [address, port] = LocalEndpoint(socket);
  return IsLoopback(address);
}

}  // namespace tandem
