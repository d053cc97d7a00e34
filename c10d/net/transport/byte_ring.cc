#include "tandem/c10d/net/transport/byte_ring.h"

#include <algorithm>
#include <cstring>

#include "tandem/core/status.h"

namespace tandem::c10d::net {

absl::StatusOr<Fd> ByteRing::CreateFile(size_t capacity) {
  return CreateMemoryFile("tandem-ring", kDataOffset + capacity);
}

absl::StatusOr<ByteRing> ByteRing::Map(const Fd& file, size_t capacity) {
  TANDEM_ASSIGN_OR_RETURN(Mapping memory, Mapping::OfFile(file.get()));
  if (memory.size() != kDataOffset + capacity) {
    return DataLoss("a peer's ring has %d bytes, not %d", memory.size(),
                    kDataOffset + capacity);
  }
  return ByteRing(std::move(memory));
}

size_t ByteRing::Write(absl::Span<const iovec> pieces) const {
  return Move(pieces, /*writes=*/true, state().written,
              state().read.load() + capacity());
}

size_t ByteRing::Read(absl::Span<const iovec> pieces) const {
  return Move(pieces, /*writes=*/false, state().read, state().written.load());
}

size_t ByteRing::Move(absl::Span<const iovec> pieces, bool writes,
                      std::atomic<uint64_t>& cursor, uint64_t limit) const {
  // A cursor is published after at most this many bytes, so that the two ends
  // copy at the same time.
  constexpr size_t kMaxPieceBytes = size_t{32} << 10;
  std::byte* const ring = memory_.data() + kDataOffset;
  const uint64_t start = cursor.load(std::memory_order_relaxed);
  uint64_t position = start;
  uint64_t published = start;
  for (const iovec& piece : pieces) {
    auto* data = static_cast<std::byte*>(piece.iov_base);
    size_t left = std::min(piece.iov_len, limit - position);
    while (left > 0) {
      const size_t offset = position & (capacity() - 1);
      const size_t bytes =
          std::min({left, capacity() - offset, kMaxPieceBytes});
      std::memcpy(writes ? ring + offset : data, writes ? data : ring + offset,
                  bytes);
      data += bytes;
      left -= bytes;
      position += bytes;
      if (position - published >= kMaxPieceBytes) {
        published = position;
        cursor.store(position, std::memory_order_release);
      }
    }
  }
  // This store is sequentially consistent, as SleepFlag requires.
  if (position != start) cursor.store(position);
  return position - start;
}

}  // namespace tandem::c10d::net
