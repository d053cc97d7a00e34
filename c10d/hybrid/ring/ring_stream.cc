#include "tandem/c10d/hybrid/ring/ring_stream.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <utility>

#include "tandem/core/os/memory.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d::hybrid {
namespace {

// A cursor is published after at most this many bytes, so that the two sides
// copy at the same time.
constexpr size_t kMaxPieceBytes = size_t{32} << 10;

// The start of a ring's memory. All zeros is the initial state, and each field
// has a cache line to itself.
struct RingState {
  // How many bytes have been written to the ring, and read from it.
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  // Nonzero if the side that owns this ring must be woken when a cursor of
  // either ring moves.
  alignas(64) std::atomic<uint32_t> owner_is_asleep;
};

// Where a ring's bytes start in its memory.
constexpr size_t kDataOffset = 4096;

Deadline Now() { return Deadline::After(absl::ZeroDuration()); }

RingState& StateOf(const Mapping& ring) {
  return *reinterpret_cast<RingState*>(ring.data());
}

// Each side makes the ring that it writes, so it can send before the other has
// done anything. The first byte that it puts on the socket carries that ring's
// descriptor, and every later byte is a wake-up.
class RingStream final : public net::ByteStream {
 public:
  RingStream(Fd socket, size_t ring_bytes)
      : socket_(std::move(socket)), ring_bytes_(ring_bytes) {}

  absl::StatusOr<size_t> Write(absl::Span<const iovec> pieces) override {
    if (!HasBothRings()) TANDEM_RETURN_IF_ERROR(ExchangeRings());
    if (has_hung_up_) return HungUp();
    if (outgoing_.data() == nullptr) return 0;
    RingState& state = StateOf(outgoing_);
    const size_t bytes = Move(pieces, /*writes=*/true, state.written,
                              state.read.load() + ring_bytes_);
    if (bytes > 0) WakePeer();
    return bytes;
  }

  absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces) override {
    if (!HasBothRings()) TANDEM_RETURN_IF_ERROR(ExchangeRings());
    size_t bytes = 0;
    if (incoming_.data() != nullptr) {
      RingState& state = StateOf(incoming_);
      bytes = Move(pieces, /*writes=*/false, state.read, state.written.load());
    }
    if (bytes == 0 && has_hung_up_) return HungUp();
    if (bytes > 0) WakePeer();
    return bytes;
  }

  uint32_t PrepareToSleep(bool /*writes*/, bool /*reads*/) override {
    // Until the peer's ring is mapped, its descriptor is what wakes this side.
    if (incoming_.data() != nullptr) {
      std::array<char, 64> wake_ups;
      const ssize_t count =
          recv(socket_.get(), wake_ups.data(), wake_ups.size(), 0);
      has_hung_up_ |= count == 0 || (count < 0 && errno == ECONNRESET);
    }
    // The next Read or Write meets any error again.
    ShareOutgoing().IgnoreError();
    if (outgoing_.data() != nullptr) {
      StateOf(outgoing_).owner_is_asleep.store(1);
    }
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
    if (outgoing_.data() != nullptr) return absl::OkStatus();
    TANDEM_ASSIGN_OR_RETURN(
        const Fd file,
        CreateMemoryFile("tandem-ring", kDataOffset + ring_bytes_));
    TANDEM_ASSIGN_OR_RETURN(Mapping ring, Mapping::OfFile(file.get()));
    const absl::Status sent = SendFd(socket_, file.get(), Now());
    // A peer that has gone may still have left data to read.
    if (sent.ok() || HasHungUp(socket_)) outgoing_ = std::move(ring);
    return absl::IsResourceExhausted(sent) ? sent : absl::OkStatus();
  }

  bool HasBothRings() const {
    return outgoing_.data() != nullptr && incoming_.data() != nullptr;
  }

  // Shares this side's ring, and maps the peer's if it has arrived. The second
  // must not wait for the first, since only receiving takes descriptors out of
  // flight.
  absl::Status ExchangeRings() {
    TANDEM_RETURN_IF_ERROR(ShareOutgoing());
    if (incoming_.data() != nullptr) return absl::OkStatus();
    const size_t bytes = kDataOffset + ring_bytes_;
    const absl::StatusOr<Fd> file = ReceiveFd(socket_, Now());
    has_hung_up_ = absl::IsUnavailable(file.status());
    if (has_hung_up_ || absl::IsDeadlineExceeded(file.status())) {
      return absl::OkStatus();
    }
    TANDEM_RETURN_IF_ERROR(file.status());
    TANDEM_ASSIGN_OR_RETURN(Mapping ring, Mapping::OfFile(file->get()));
    if (ring.size() != bytes) {
      return DataLoss("a peer's ring has %d bytes, not %d", ring.size(), bytes);
    }
    incoming_ = std::move(ring);
    return absl::OkStatus();
  }

  // Copies a prefix of `pieces` to this side's ring or from the other's, until
  // `cursor` reaches `limit`. Returns its length.
  size_t Move(absl::Span<const iovec> pieces, bool writes,
              std::atomic<uint64_t>& cursor, uint64_t limit) {
    std::byte* const ring =
        (writes ? outgoing_ : incoming_).data() + kDataOffset;
    const uint64_t start = cursor.load(std::memory_order_relaxed);
    uint64_t position = start;
    uint64_t published = start;
    for (const iovec& piece : pieces) {
      auto* data = static_cast<std::byte*>(piece.iov_base);
      size_t left = std::min(piece.iov_len, limit - position);
      while (left > 0) {
        const size_t offset = position & (ring_bytes_ - 1);
        const size_t bytes =
            std::min({left, ring_bytes_ - offset, kMaxPieceBytes});
        std::memcpy(writes ? ring + offset : data,
                    writes ? data : ring + offset, bytes);
        data += bytes;
        left -= bytes;
        position += bytes;
        if (position - published >= kMaxPieceBytes) {
          published = position;
          cursor.store(position, std::memory_order_release);
        }
      }
    }
    // This store, and the load in WakePeer, pair with those of a side that is
    // going to sleep, which sets its flag and then reads the cursors.
    if (position != start) cursor.store(position);
    return position - start;
  }

  // Wakes the peer if it sleeps, after a cursor has moved.
  void WakePeer() {
    // The descriptor must be the first byte. Until then the peer's sleeps time
    // out.
    if (outgoing_.data() == nullptr) return;
    // Its flag is in its ring. If that has not arrived, assume the worst.
    if (incoming_.data() != nullptr) {
      std::atomic<uint32_t>& is_asleep = StateOf(incoming_).owner_is_asleep;
      if (is_asleep.load() == 0 || is_asleep.exchange(0) == 0) return;
    }
    send(socket_.get(), "", 1, MSG_NOSIGNAL);
  }

  const Fd socket_;
  const size_t ring_bytes_;
  // Each is empty until it is shared.
  Mapping outgoing_;
  Mapping incoming_;
  bool has_hung_up_ = false;  // As of the last look at the socket.
};

}  // namespace

std::unique_ptr<net::ByteStream> NewRingStream(Fd socket, size_t ring_bytes) {
  return std::make_unique<RingStream>(std::move(socket), ring_bytes);
}

}  // namespace tandem::c10d::hybrid
