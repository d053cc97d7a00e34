// Listening on TCP, and choosing the address to listen on. "Numeric address"
// means an IPv4 or IPv6 address as text, not a host name.

#ifndef TANDEM_CORE_OS_NETWORK_H_
#define TANDEM_CORE_OS_NETWORK_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/fd.h"

namespace tandem {

struct TcpListener {
  Fd socket;
  int port;
};

// Listens on the numeric `address` and no other, on a port that the kernel
// chooses.
absl::StatusOr<TcpListener> ListenTcp(const std::string& address);

// Blocks until a client connects, and returns its socket, which is nonblocking
// and has TCP_NODELAY set.
absl::StatusOr<Fd> AcceptTcp(const Fd& listener, Deadline deadline);

// Starts to connect to the numeric `address`, and returns a nonblocking socket
// with TCP_NODELAY set. A failure that comes later shows in the first send.
absl::StatusOr<Fd> StartConnectingTcp(const std::string& address, int port);

// Returns the numeric address of the network interface `name`: IPv4 if it has
// one, and otherwise an IPv6 address that is not link-local.
absl::StatusOr<std::string> AddressOfInterface(std::string_view name);

// Returns the address of this host from which it would reach the numeric
// `address`. Nothing is sent.
absl::StatusOr<std::string> AddressTowards(const std::string& address);

// Returns whether the TCP `socket` is bound to a loopback address.
bool IsOnLoopback(const Fd& socket);

// IsIpv6 and IsLoopback take a numeric address.
inline bool IsIpv6(std::string_view address) {
  return address.find(':') != std::string_view::npos;
}
inline bool IsLoopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

}  // namespace tandem

#endif  // TANDEM_CORE_OS_NETWORK_H_
