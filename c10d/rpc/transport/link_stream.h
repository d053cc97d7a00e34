#ifndef TANDEM_C10D_RPC_TRANSPORT_LINK_STREAM_H_
#define TANDEM_C10D_RPC_TRANSPORT_LINK_STREAM_H_

#include <atomic>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/net/transport/byte_ring.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d::rpc::internal {

// Carries the bytes of a Link, in each direction through a socket or, between
// workers on one host, through a ring in shared memory. No method blocks.
//
// Both directions start on the socket. The reader of a direction offers a ring,
// and its writer switches to that at a point that it marks in the stream. From
// then on, each byte in that direction of the socket is a wake-up, which says
// that a ring has moved. None is sent while a thread of the reader polls the
// ring, so a call then takes no system call. The socket still shows a hang-up.
//
// One thread at a time may use the writing side, and one the reading side. The
// polling methods are thread-safe. Open and Close need both sides.
class LinkStream {
 public:
  // The capacity of a ring, which is about that of a local socket.
  static constexpr size_t kRingBytes = size_t{256} << 10;

  explicit LinkStream(bool is_local) : is_local_(is_local) {}

  void Open(Fd socket) { socket_ = std::move(socket); }

  // Hangs up, even if a child process has inherited the socket.
  void Close();

  const Fd& socket() const { return socket_; }

  // Returns DeadlineExceeded if the peer's host has stopped acknowledging data.
  absl::Status CheckAcknowledged() const;

  // The writing side.

  // Sends a prefix of `bytes`, and returns its length. If the peer has gone,
  // the bytes are discarded and count as sent, and ReadSocket reports the loss.
  // If the prefix is short, the socket shows when more can be sent: by becoming
  // readable if writes_to_ring(), and otherwise writable.
  size_t Write(std::string_view bytes);

  // Works like Write, but also passes the descriptor `fd`. Returns nullopt if
  // the kernel refuses, because the user has too many descriptors in flight.
  // Requires a local socket, and not writes_to_ring().
  std::optional<size_t> WriteWithFd(std::string_view bytes, int fd);

  // Maps the ring that the peer has offered, and returns whether it could.
  bool MapOutgoingRing(const Fd& file);

  // Sends all later bytes through the ring. Requires MapOutgoingRing.
  void StartWritingToRing() { writes_to_ring_ = true; }
  bool writes_to_ring() const { return writes_to_ring_; }

  // Makes the peer's socket readable. Requires writes_to_ring().
  void WakePeer() { CountSent(Send("."), 1); }

  // The reading side.

  // Creates a ring for the peer to write to, and returns its file to offer.
  absl::StatusOr<Fd> CreateIncomingRing();

  // Expects all later bytes in the ring. Fails if none was offered.
  absl::Status StartReadingRing();
  bool reads_ring() const { return reads_ring_; }

  // Reads the socket once, and returns how many bytes it put in `buffer`, which
  // may be 0. They are only wake-ups if reads_ring(). A descriptor that comes
  // with them is stored in `file`. Returns Unavailable if the peer has hung up,
  // and DeadlineExceeded if its host is silent.
  absl::StatusOr<size_t> ReadSocket(absl::Span<char> buffer, Fd& file);

  // The rest requires reads_ring().

  // Fills a prefix of `buffer` from the ring, and returns its length.
  size_t ReadRing(absl::Span<char> buffer) const;

  // Returns whether the peer waits to hear that ReadRing has made room. It does
  // so only once for each such wait.
  bool TakeWriterIsAsleep() const {
    return incoming_.writer_is_asleep().Take();
  }

  // Has the peer send a wake-up with its next bytes, unless a thread is
  // polling. Read the ring to its end afterwards.
  void RequestWakeUp() const {
    if (!is_polled_) incoming_.reader_is_asleep().Set();
  }

  // Polling.

  // Makes the calling thread the one that watches the ring, in place of the
  // wake-ups. Returns false if there is no ring or another thread does.
  bool BeginPolling();

  bool HasBytesInRing() const { return incoming_.HasBytes(); }

  // Undoes BeginPolling. The caller must still see to any bytes that are in the
  // ring afterwards. `resumes_soon` says that it has got what it was polling
  // for, and so is likely to poll again once it has dealt with that.
  void EndPolling(bool resumes_soon);

 private:
  // Wakes the peer, after a write to the ring, unless it is polling that.
  void WakeReader();

  ssize_t Send(std::string_view bytes) const;

  // Returns how many of `size` bytes count as sent by a system call that has
  // just returned `result`. After an error, ends this direction of the socket.
  size_t CountSent(ssize_t result, size_t size);

  const bool is_local_;
  Fd socket_;
  // The rings stay mapped after Close, since a thread may be polling.
  net::ByteRing outgoing_;
  net::ByteRing incoming_;
  bool writes_to_ring_ = false;
  std::atomic<bool> reads_ring_ = false;
  std::atomic<bool> is_polled_ = false;
  // The errno of the first send that failed. A socket reports its error only
  // once, so a receive then sees just the end of the stream.
  std::atomic<int> send_error_ = 0;
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_LINK_STREAM_H_
