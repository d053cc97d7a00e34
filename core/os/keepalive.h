// Finds a host that has vanished, from the silence of a TCP connection to it.
// It is the peer's kernel that answers, so a process that is stopped or does
// not read is not taken for lost.

#ifndef TANDEM_CORE_OS_KEEPALIVE_H_
#define TANDEM_CORE_OS_KEEPALIVE_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/core/os/fd.h"

namespace tandem {

// Returns after how many seconds with no packet from it a host is lost. That is
// 10, unless TANDEM_HOST_TIMEOUT gives another number. CheckSilentSeconds
// returns an error if that variable is not valid.
int SilentSeconds();
absl::Status CheckSilentSeconds();

// How often the owner of a socket should call IsUnacknowledged.
inline constexpr absl::Duration kAcknowledgementInterval = absl::Seconds(2);

// Makes `socket` fail after SilentSeconds() of silence, provided that it is
// idle. A local socket refuses the TCP options, and does not need them.
void EnableKeepalive(const Fd& socket);

// Returns whether `socket` has been retransmitting for SilentSeconds() with no
// answer, which keepalive does not cover. TCP_USER_TIMEOUT would also end a
// connection whose window is full, as that to a stopped process may be.
bool IsUnacknowledged(const Fd& socket);

// Returns whether a connection that ended with the errno `error_number`, or
// with 0 at the end of its stream, was closed by the peer. Any other error
// means that the network no longer reaches the peer.
bool IsHangUp(int error_number);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_KEEPALIVE_H_
