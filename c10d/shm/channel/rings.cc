#include "tandem/c10d/shm/channel/rings.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::shm {
namespace {

// The longest tail in a ring. The receiver can then start on one piece of a
// large message while the sender writes the next.
constexpr size_t kMaxTailBytes = size_t{32} << 10;

// The longest tail after which the sender calls PrefetchNextTail. The pieces of
// a longer message follow each other with no pause in which to do that.
constexpr size_t kMaxPrefetchedBytes = size_t{8} << 10;

// The most that one Read copies from a peer's pool, which bounds its time.
constexpr size_t kMaxInPlaceReadBytes = size_t{1} << 20;

}  // namespace

size_t Rings::MemoryBytes(int ranks) {
  return BuffersOffset(ranks) + kRingBytes * ranks * ranks;
}

size_t Rings::BuffersOffset(int ranks) {
  return RoundUp(sizeof(RingState) * ranks * ranks, PageSize());
}

Rings::Rings(std::byte* memory, const Channel& channel, Pools& pools)
    : channel_(channel),
      pools_(pools),
      states_(reinterpret_cast<RingState*>(memory)),
      buffers_(memory + BuffersOffset(channel.ranks())),
      outgoing_(channel.ranks()),
      incoming_(channel.ranks()) {}

size_t Rings::Write(int peer, Bytes bytes, Bytes next) {
  Outgoing& outgoing = outgoing_[peer];
  if (outgoing.sent_ahead > 0) return std::exchange(outgoing.sent_ahead, 0);
  if (IsSentInPlace(bytes)) return WriteInPlace(peer, bytes);
  if (bytes.size() > sizeof(RecordHead::bytes)) {
    return WriteRecord(peer, {}, bytes).value_or(0);
  }
  const std::optional<size_t> sent_ahead =
      WriteRecord(peer, bytes, IsSentInPlace(next) ? Bytes() : next);
  if (!sent_ahead) return 0;
  outgoing.sent_ahead = *sent_ahead;
  return bytes.size();
}

std::optional<size_t> Rings::WriteRecord(int peer, Bytes head, Bytes tail,
                                         bool is_pooled) {
  // A send that no one will read must not succeed. Stalling it lets the
  // backend's CheckPeers report the cause.
  if (channel_.HasFailed() || channel_.HasClosed(peer)) return std::nullopt;
  Outgoing& outgoing = outgoing_[peer];
  RingState& state = states_[IndexOf(channel_.rank(), peer)];
  const uint64_t tail_position = outgoing.written + kCacheLine;
  const size_t tail_start = tail_position % kRingBytes;
  const bool fits_in_head =
      !is_pooled && head.size() + tail.size() <= sizeof(RecordHead::bytes);
  size_t copied =
      is_pooled || fits_in_head
          ? 0
          : std::min({tail.size(), kMaxTailBytes, kRingBytes - tail_start});
  // The next record's head must be free too, since its flag is cleared here.
  const uint64_t end_without_tail = tail_position + kCacheLine;
  if (end_without_tail + copied > outgoing.cached_read + kRingBytes) {
    outgoing.cached_read = state.read.load();
    const uint64_t limit = outgoing.cached_read + kRingBytes;
    if (end_without_tail + std::min<size_t>(copied, 1) > limit) {
      return std::nullopt;
    }
    copied = std::min(copied, limit - end_without_tail);
  }
  if (outgoing.written == 0) state.is_in_use.store(true);

  std::byte* const buffer = Buffer(channel_.rank(), peer);
  RecordHead& record = HeadAt(buffer, outgoing.written);
  outgoing.written = tail_position + RoundUp(copied, kCacheLine);
  HeadAt(buffer, outgoing.written)
      .is_ready.store(false, std::memory_order_relaxed);
  std::copy_n(tail.data(), copied, buffer + tail_start);
  // The receiver polls the head's cache line, so write that last and at once.
  std::byte* const head_end = std::ranges::copy(head, record.bytes.data()).out;
  if (fits_in_head) std::ranges::copy(tail, head_end);
  record.is_pooled = is_pooled;
  record.head_bytes =
      is_pooled ? 0 : head.size() + (fits_in_head ? tail.size() : 0);
  record.tail_bytes = is_pooled ? tail.size() : copied;
  // StepBarrier::Publish explains why this is not one atomic exchange.
  record.is_ready.store(true, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  channel_.event_count().NotifyAll();
  if (copied <= kMaxPrefetchedBytes) PrefetchNextTail(buffer, outgoing, copied);
  return is_pooled || fits_in_head ? tail.size() : copied;
}

void Rings::PrefetchNextTail(std::byte* buffer, const Outgoing& outgoing,
                             size_t bytes) {
  const uint64_t begin = outgoing.written + kCacheLine;
  const size_t start = begin % kRingBytes;
  bytes = std::min(
      {bytes, kRingBytes - start, outgoing.cached_read + kRingBytes - begin});
  // A prefetch instruction would not do: AMD's cores take a line only for a
  // real store.
  for (size_t i = 0; i < bytes; i += kCacheLine) {
    *static_cast<volatile std::byte*>(buffer + start + i) = {};
  }
}

size_t Rings::WriteInPlace(int peer, Bytes payload) {
  Outgoing& outgoing = outgoing_[peer];
  if (!outgoing.awaits_reader) {
    uint64_t offset = pools_.OffsetOf(payload).value_or(0);
    const Bytes head(reinterpret_cast<std::byte*>(&offset), sizeof(offset));
    outgoing.awaits_reader =
        WriteRecord(peer, head, payload, /*is_pooled=*/true).has_value();
    return 0;
  }
  outgoing.cached_read = states_[IndexOf(channel_.rank(), peer)].read.load();
  outgoing.awaits_reader = outgoing.cached_read != outgoing.written;
  return outgoing.awaits_reader ? 0 : payload.size();
}

size_t Rings::Read(int peer, Bytes bytes) {
  Incoming& incoming = incoming_[peer];
  RingState& state = states_[IndexOf(peer, channel_.rank())];
  if (!incoming.is_in_use) {
    incoming.is_in_use = state.is_in_use.load();
    if (!incoming.is_in_use) return 0;
  }
  std::byte* const buffer = Buffer(peer, channel_.rank());
  const RecordHead& record = HeadAt(buffer, incoming.read);
  if (!record.is_ready.load()) return 0;

  // The lengths are a peer's, so limit them to the record and the buffer.
  const size_t tail_start = (incoming.read + kCacheLine) % kRingBytes;
  const size_t head_bytes =
      std::min<size_t>(record.head_bytes, record.bytes.size());
  const size_t tail_bytes =
      record.is_pooled ? record.tail_bytes
                       : std::min(record.tail_bytes, kRingBytes - tail_start);
  const size_t offset = incoming.record_bytes_read;
  if (offset < head_bytes) {
    bytes = bytes.subspan(0, head_bytes - offset);
    std::copy_n(record.bytes.data() + offset, bytes.size(), bytes.data());
  } else if (record.is_pooled) {
    bytes =
        bytes.subspan(0, std::min(tail_bytes - offset, kMaxInPlaceReadBytes));
    if (!ReadInPlace(peer, record, offset, bytes)) return 0;
  } else {
    bytes = bytes.subspan(0, head_bytes + tail_bytes - offset);
    CopyAndDirtySource(buffer + tail_start + (offset - head_bytes), bytes);
  }

  incoming.record_bytes_read += bytes.size();
  if (incoming.record_bytes_read == head_bytes + tail_bytes) {
    incoming.record_bytes_read = 0;
    incoming.read +=
        kCacheLine + (record.is_pooled ? 0 : RoundUp(tail_bytes, kCacheLine));
    state.read.store(incoming.read);
    channel_.event_count().NotifyAll();
  }
  return bytes.size();
}

bool Rings::ReadInPlace(int peer, const RecordHead& record, size_t offset,
                        Bytes target) {
  uint64_t pool_offset = 0;
  std::memcpy(&pool_offset, record.bytes.data(), sizeof(pool_offset));
  status_.Update(pools_.Map(peer, pool_offset, offset + target.size()));
  if (!status_.ok()) return false;
  CopyToTensor(pools_.At(peer, pool_offset + offset), target);
  // A sender whose group has failed may have reused its tensor.
  return !channel_.HasFailedSinceReading();
}

}  // namespace tandem::c10d::shm
