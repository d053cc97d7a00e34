#ifndef TANDEM_C10D_SHM_CHANNEL_RINGS_H_
#define TANDEM_C10D_SHM_CHANNEL_RINGS_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/shm/channel/channel.h"
#include "tandem/c10d/shm/channel/pools.h"

namespace tandem::c10d::shm {

// Carries sends and receives through shared memory: one single-producer,
// single-consumer ring buffer for each ordered pair of ranks. It provides the
// byte streams on which MessageMatcher runs, independently of the Channel's
// steps.
//
// Layout. All zeros is the initial state. A pair that never sends takes address
// space for its ring buffer, but no memory.
//
//   RingState[receiver][sender]
//   (padding up to a page boundary)
//   ring buffers[receiver][sender]
//
// Protocol. A ring holds records. A record starts with one cache line, a
// RecordHead, which has the ready flag and room for a message's header and a
// tiny payload. The receiver polls that line, so a tiny message moves no other.
// A larger payload is the record's tail, which follows in whole cache lines.
// The sender clears the flag of the next record before it sets this one's, so
// the receiver never takes old bytes for a flag. The receiver advances `read`
// past each record that it has finished with.
//
// A payload that lies in the sender's pool, and would not fit in the ring, is
// not copied there. Its record has its offset, the receiver reads it in place,
// and the send is done when `read` has passed that record.
//
// Ordering. The ready flag publishes a record, and `read` frees it. Each store
// of either is sequentially consistent or is followed by such a fence, as
// EventCount requires.
//
// Thread-compatible. Each rank has its own Rings over the same memory.
class Rings final : public Links {
 public:
  // The largest payload that fits in an empty ring, so that its send finishes
  // without the receiver.
  static constexpr size_t kMaxBufferedBytes = size_t{256} << 10;

  // Returns the size of the shared memory for a group of `ranks` ranks.
  static size_t MemoryBytes(int ranks);

  // `memory` has MemoryBytes() bytes that start as zeros. `channel` supplies
  // the event count and the failed and closed flags. All three arguments must
  // outlive this object.
  Rings(std::byte* memory, const Channel& channel, Pools& pools);

  // Returns the memory of the ring buffers that this rank reads.
  Bytes incoming_buffers() const {
    return {Buffer(0, channel_.rank()), channel_.ranks() * kRingBytes};
  }

  // Returns the error that has stopped a Read, which could not map a peer's
  // tensor. Otherwise returns OK.
  const absl::Status& status() const { return status_; }

  // Sends a prefix of `bytes` to `peer`, and returns its length. Returns 0 if
  // the buffer is full, the peer has closed or the group has failed.
  size_t Write(int peer, Bytes bytes, Bytes next) override;

  // Fills a prefix of `bytes` from what `peer` has sent, and returns its
  // length. Returns 0 if the buffer is empty.
  size_t Read(int peer, Bytes bytes) override;

  bool HasEnded(int peer, bool /*sends*/) const override {
    return channel_.HasClosed(peer);
  }

 private:
  // The size of each ring buffer. The extra bytes are for the records' heads.
  static constexpr size_t kRingBytes = kMaxBufferedBytes + 4096;

  // The first cache line of a record. The record's bytes are the first
  // `head_bytes` of `bytes`, followed by `tail_bytes` more.
  struct alignas(kCacheLine) RecordHead {
    std::atomic<bool> is_ready;
    // Whether the tail is in the sender's pool, at the offset that `bytes` has.
    bool is_pooled;
    uint8_t head_bytes;
    uint64_t tail_bytes;
    std::array<std::byte, 48> bytes;
  };
  static_assert(sizeof(RecordHead) == kCacheLine);

  // What the two ends of a ring share beside its buffer.
  struct alignas(kCacheLinePair) RingState {
    // The position of the first record that the receiver has not finished.
    // Positions count the bytes that have passed through the ring.
    std::atomic<uint64_t> read;
    // Whether the sender has used the ring. Until then the receiver does not
    // poll the buffer, since even reading a page makes the kernel allocate it.
    std::atomic<bool> is_in_use;
  };

  // This rank's own state as the sender to one peer.
  struct Outgoing {
    uint64_t written = 0;  // The position of the next record.
    // The peer's `read` when this rank last loaded it. That load moves a cache
    // line between cores, so it is repeated only if the ring seems too full.
    uint64_t cached_read = 0;
    // How much of a payload went with its header. The next Write returns this.
    size_t sent_ahead = 0;
    // Whether the latest record names a payload that the peer may be reading in
    // place.
    bool awaits_reader = false;
  };

  // This rank's own state as the receiver from one peer.
  struct Incoming {
    bool is_in_use = false;        // A copy of RingState::is_in_use.
    uint64_t read = 0;             // A copy of RingState::read.
    size_t record_bytes_read = 0;  // Of the record at `read`.
  };

  // Returns the offset of the first ring buffer in the shared memory.
  static size_t BuffersOffset(int ranks);

  // Returns the index of the state and the buffer for that pair of ranks.
  size_t IndexOf(int from, int to) const {
    return static_cast<size_t>(to) * channel_.ranks() + from;
  }

  std::byte* Buffer(int from, int to) const {
    return buffers_ + IndexOf(from, to) * kRingBytes;
  }

  // Returns the head of the record at `position` of `buffer`.
  static RecordHead& HeadAt(std::byte* buffer, uint64_t position) {
    return *reinterpret_cast<RecordHead*>(buffer + position % kRingBytes);
  }

  // Returns whether a payload should be read in place.
  bool IsSentInPlace(Bytes payload) const {
    return payload.size() > kMaxBufferedBytes && pools_.OffsetOf(payload);
  }

  // Writes a record to `peer` that has `head`, and as much of `tail` as fits.
  // `is_pooled` is for RecordHead. Returns how many bytes of the tail it has,
  // or nullopt if the ring has no room for a record.
  std::optional<size_t> WriteRecord(int peer, Bytes head, Bytes tail,
                                    bool is_pooled = false);

  // Writes to the free cache lines of `buffer` that the next tail would take if
  // it had `bytes`, which brings them to this core. Successive messages are
  // often alike, so the next one is then written without waiting for them.
  static void PrefetchNextTail(std::byte* buffer, const Outgoing& outgoing,
                               size_t bytes);

  // Write for a payload for which IsSentInPlace is true.
  size_t WriteInPlace(int peer, Bytes payload);

  // Copies to `target` the bytes from `offset` on of the pooled tail of
  // `record`, which `peer` sent. Returns whether they are valid.
  bool ReadInPlace(int peer, const RecordHead& record, size_t offset,
                   Bytes target);

  const Channel& channel_;
  Pools& pools_;
  RingState* const states_;
  std::byte* const buffers_;
  // Indexed by peer.
  std::vector<Outgoing> outgoing_;
  std::vector<Incoming> incoming_;
  absl::Status status_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_RINGS_H_
