// Stream sockets whose every wait has a deadline. A peer that has gone gives
// Unavailable, never SIGPIPE.

#ifndef TANDEM_CORE_OS_SOCKET_H_
#define TANDEM_CORE_OS_SOCKET_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/fd.h"

namespace tandem {

// As "host:80" or "[::1]:80".
std::string HostPort(std::string_view host, int port);

// Returns the numeric addresses of `host`, in both IP families. Unavailable
// means that the name service may know it later.
absl::StatusOr<std::vector<std::string>> Resolve(std::string_view host,
                                                 Deadline deadline);

// Makes one attempt to connect to a numeric address.
absl::StatusOr<Fd> ConnectTcp(const std::string& address, int port,
                              Deadline deadline);

// Local sockets have names in Linux's abstract namespace, which leave no file
// behind. Both ends admit only processes of the same user.
absl::StatusOr<Fd> ListenLocal(std::string_view name);
absl::StatusOr<Fd> AcceptLocal(const Fd& listener, Deadline deadline);
absl::StatusOr<Fd> ConnectLocal(std::string_view name);

absl::Status Send(const Fd& socket, std::string_view bytes, Deadline deadline);

// Receives at least one byte, and returns how many.
absl::StatusOr<size_t> ReceiveSome(const Fd& socket, absl::Span<char> buffer,
                                   Deadline deadline);

// Fills `buffer`.
absl::Status Receive(const Fd& socket, absl::Span<char> buffer,
                     Deadline deadline);

// Passes a copy of a descriptor over a local socket.
absl::Status SendFd(const Fd& socket, int fd, Deadline deadline);
absl::StatusOr<Fd> ReceiveFd(const Fd& socket, Deadline deadline);

// Whether the other end has been closed. Does not wait.
bool HasHungUp(const Fd& socket);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_SOCKET_H_
