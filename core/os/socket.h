// TCP and local (Unix-domain) stream sockets, whose every wait has a deadline.
// A peer that has gone causes the error Unavailable, never SIGPIPE.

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

// NewSocket and TryAccept call socket and accept for a socket that does not
// block and is closed on exec. On failure the result is not open: see errno.
Fd NewSocket(int family, int type);
Fd TryAccept(const Fd& listener);

// Formats an address like "host:80" or "[::1]:80".
std::string HostPort(std::string_view host, int port);

// Returns the numeric addresses of `host`, in both IP families. The error
// Unavailable means that the name service failed for now, and a retry may work.
absl::StatusOr<std::vector<std::string>> Resolve(std::string_view host,
                                                 Deadline deadline);

// Makes one attempt to connect to a numeric address.
absl::StatusOr<Fd> ConnectTcp(const std::string& address, int port,
                              Deadline deadline);

// Listens on a local socket. `name` is in Linux's abstract namespace, so no
// file is left behind.
absl::StatusOr<Fd> ListenLocal(std::string_view name);

// Blocks until a process of the same user connects, and returns its socket.
// Connections from other users are closed.
absl::StatusOr<Fd> AcceptLocal(const Fd& listener, Deadline deadline);

// Makes one attempt to connect to a local socket. Fails if the listener belongs
// to another user.
absl::StatusOr<Fd> ConnectLocal(std::string_view name);

// Returns whether a process of any user listens on the local socket `name`,
// even if its backlog is full. The listener may see a connection that hangs up.
absl::StatusOr<bool> HasLocalListener(std::string_view name);

// Blocks until all of `bytes` have been sent.
absl::Status Send(const Fd& socket, std::string_view bytes, Deadline deadline);

// Blocks until at least one byte has been received, and returns how many were.
absl::StatusOr<size_t> ReceiveSome(const Fd& socket, absl::Span<char> buffer,
                                   Deadline deadline);

// Blocks until all of `buffer` has been filled.
absl::Status Receive(const Fd& socket, absl::Span<char> buffer,
                     Deadline deadline);

// Acts as send on a local socket, but also passes a copy of the descriptor
// `fd`.
ssize_t TrySendWithFd(const Fd& socket, std::string_view bytes, int fd);

// Acts as recv, but also stores in `file` a descriptor that came with the
// bytes.
ssize_t TryReceiveWithFd(const Fd& socket, absl::Span<char> buffer, Fd& file);

// Sends a copy of the descriptor `fd` over a local socket.
absl::Status SendFd(const Fd& socket, int fd, Deadline deadline);

// Receives a descriptor that the peer sent with SendFd.
absl::StatusOr<Fd> ReceiveFd(const Fd& socket, Deadline deadline);

// Returns whether the other end has been closed. Does not wait.
bool HasHungUp(const Fd& socket);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_SOCKET_H_
