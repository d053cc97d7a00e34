// Listening on TCP, and choosing the address to do it on.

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

// Listens on a numeric address alone, on a port that the kernel chooses.
absl::StatusOr<TcpListener> ListenTcp(const std::string& address);
absl::StatusOr<Fd> AcceptTcp(const Fd& listener, Deadline deadline);

// The numeric address of a network interface: IPv4 if it has one, and otherwise
// IPv6 that is not link-local.
absl::StatusOr<std::string> AddressOfInterface(std::string_view name);

// This host's address on the route to a numeric one. Nothing is sent.
absl::StatusOr<std::string> AddressTowards(const std::string& address);

inline bool IsIpv6(std::string_view address) {
  return address.find(':') != std::string_view::npos;
}
inline bool IsLoopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

}  // namespace tandem

#endif  // TANDEM_CORE_OS_NETWORK_H_
