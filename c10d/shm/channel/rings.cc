#include "tandem/c10d/shm/channel/rings.h"

#include <algorithm>
#include <cstring>

#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::shm {

size_t Rings::MemoryBytes(int ranks) {
  return RingsOffset(ranks) + kRingBytes * ranks * ranks;
}

size_t Rings::RingsOffset(int ranks) {
  return RoundUp(sizeof(Cursors) * ranks * ranks, PageSize());
}

Rings::Rings(std::byte* memory, const Channel& channel)
    : channel_(channel),
      cursors_(reinterpret_cast<Cursors*>(memory)),
      rings_(memory + RingsOffset(channel.ranks())),
      cached_read_cursors_(channel.ranks()) {}

size_t Rings::Write(int peer, Bytes bytes, Bytes /*next*/) {
  // A send that no one will read must not succeed. Stalling it lets the
  // backend's CheckPeers report the cause.
  if (channel_.HasFailed() || channel_.HasClosed(peer)) return 0;
  const size_t index = IndexOf(channel_.rank(), peer);
  Cursors& cursors = cursors_[index];
  const uint64_t written = cursors.written.load(std::memory_order_relaxed);
  const size_t start = written % kRingBytes;
  size_t count = std::min({bytes.size(), kMaxPieceBytes, kRingBytes - start});
  if (written + count - cached_read_cursors_[peer] > kRingBytes) {
    cached_read_cursors_[peer] = cursors.read.load();
    count =
        std::min(count, kRingBytes - (written - cached_read_cursors_[peer]));
    if (count == 0) return 0;
  }
  std::memcpy(rings_ + index * kRingBytes + start, bytes.data(), count);
  cursors.written.store(written + RoundUp(count, kCacheLine));
  channel_.event_count().NotifyAll();
  return count;
}

size_t Rings::Read(int peer, Bytes bytes) {
  const size_t index = IndexOf(peer, channel_.rank());
  Cursors& cursors = cursors_[index];
  const uint64_t read = cursors.read.load(std::memory_order_relaxed);
  const size_t start = read % kRingBytes;
  const size_t count =
      std::min({bytes.size(), kMaxPieceBytes, kRingBytes - start,
                cursors.written.load() - read});
  if (count == 0) return 0;
  CopyAndDirtySource(rings_ + index * kRingBytes + start, bytes.first(count));
  cursors.read.store(read + RoundUp(count, kCacheLine));
  channel_.event_count().NotifyAll();
  return count;
}

}  // namespace tandem::c10d::shm
