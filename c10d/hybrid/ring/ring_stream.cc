#include "tandem/c10d/hybrid/ring/ring_stream.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <utility>

#include "tandem/c10d/net/transport/byte_ring.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d::hybrid {
namespace {

using net::ByteRing;

Deadline Now() { return Deadline::After(absl::ZeroDuration()); }

// Each side makes the ring that it writes, so it can send before the other has
// done anything. The first byte that it puts on the socket carries that ring's
// descriptor, and every later byte is a wake-up. A side sleeps for both rings
// at once, and says so in the one that it writes.
class RingStream final : public net::ByteStream {
 public:
  RingStream(Fd socket, size_t ring_bytes)
      : socket_(std::move(socket)), ring_bytes_(ring_bytes) {}

  absl::StatusOr<size_t> Write(absl::Span<const iovec> pieces) override {
    if (!HasBothRings()) TANDEM_RETURN_IF_ERROR(ExchangeRings());
    if (has_hung_up_) return HungUp();
    const size_t bytes = outgoing_.is_mapped() ? outgoing_.Write(pieces) : 0;
    if (bytes > 0) WakePeer();
    return bytes;
  }

  absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces) override {
    if (!HasBothRings()) TANDEM_RETURN_IF_ERROR(ExchangeRings());
    const size_t bytes = incoming_.is_mapped() ? incoming_.Read(pieces) : 0;
    if (bytes == 0 && has_hung_up_) return HungUp();
    if (bytes > 0) WakePeer();
    return bytes;
  }

  uint32_t PrepareToSleep(bool /*writes*/, bool /*reads*/) override {
    // Until the peer's ring is mapped, its descriptor is what wakes this side.
    if (incoming_.is_mapped()) {
      std::array<char, 64> wake_ups;
      const ssize_t count =
          recv(socket_.get(), wake_ups.data(), wake_ups.size(), 0);
      has_hung_up_ |= count == 0 || (count < 0 && errno == ECONNRESET);
    }
    // The next Read or Write meets any error again.
    ShareOutgoing().IgnoreError();
    if (outgoing_.is_mapped()) outgoing_.writer_is_asleep().Set();
    return EPOLLIN;
  }

  const Fd& socket() const override { return socket_; }

  // The peer's mapping, or the descriptor in its socket, keeps what was
  // written.
  bool IsFlushed() const override { return true; }

 private:
  static absl::Status HungUp() {
    return absl::UnavailableError("it was closed");
  }

  // Makes this side's ring and sends it, unless that is done. It may have to be
  // tried again, for the kernel limits the descriptors that a user has in
  // flight.
  absl::Status ShareOutgoing() {
    if (outgoing_.is_mapped()) return absl::OkStatus();
    TANDEM_ASSIGN_OR_RETURN(const Fd file, ByteRing::CreateFile(ring_bytes_));
    TANDEM_ASSIGN_OR_RETURN(ByteRing ring, ByteRing::Map(file, ring_bytes_));
    const absl::Status sent = SendFd(socket_, file.get(), Now());
    // A peer that has gone may still have left data to read.
    if (sent.ok() || HasHungUp(socket_)) outgoing_ = std::move(ring);
    return absl::IsResourceExhausted(sent) ? sent : absl::OkStatus();
  }

  bool HasBothRings() const {
    return outgoing_.is_mapped() && incoming_.is_mapped();
  }

  // Shares this side's ring, and maps the peer's if it has arrived. The second
  // must not wait for the first, since only receiving takes descriptors out of
  // flight.
  absl::Status ExchangeRings() {
    TANDEM_RETURN_IF_ERROR(ShareOutgoing());
    if (incoming_.is_mapped()) return absl::OkStatus();
    const absl::StatusOr<Fd> file = ReceiveFd(socket_, Now());
    has_hung_up_ = absl::IsUnavailable(file.status());
    if (has_hung_up_ || absl::IsDeadlineExceeded(file.status())) {
      return absl::OkStatus();
    }
    TANDEM_RETURN_IF_ERROR(file.status());
    TANDEM_ASSIGN_OR_RETURN(incoming_, ByteRing::Map(*file, ring_bytes_));
    return absl::OkStatus();
  }

  // Wakes the peer if it sleeps, after a cursor has moved.
  void WakePeer() {
    // The descriptor must be the first byte. Until then the peer's sleeps time
    // out.
    if (!outgoing_.is_mapped()) return;
    // Its flag is in its ring. If that has not arrived, assume the worst.
    if (incoming_.is_mapped() && !incoming_.writer_is_asleep().Take()) return;
    send(socket_.get(), "", 1, MSG_NOSIGNAL);
  }

  const Fd socket_;
  const size_t ring_bytes_;
  // Each is empty until it is shared.
  ByteRing outgoing_;
  ByteRing incoming_;
  bool has_hung_up_ = false;  // As of the last look at the socket.
};

}  // namespace

std::unique_ptr<net::ByteStream> NewRingStream(Fd socket, size_t ring_bytes) {
  return std::make_unique<RingStream>(std::move(socket), ring_bytes);
}

}  // namespace tandem::c10d::hybrid
