#ifndef TANDEM_C10D_SHM_CHANNEL_RINGS_H_
#define TANDEM_C10D_SHM_CHANNEL_RINGS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/shm/channel/channel.h"

namespace tandem::c10d::shm {

// Carries sends and receives through shared memory: one single-producer,
// single-consumer ring buffer for each ordered pair of ranks. It provides the
// byte streams on which MessageMatcher runs, independently of the Channel's
// steps.
//
// Layout. All zeros is the initial state. A pair that never sends takes address
// space for its ring buffer, but no memory.
//
//   Cursors[receiver][sender]
//   (padding up to a page boundary)
//   ring buffers[receiver][sender], of kRingBytes each
//
// The cursors lie apart from the buffers, and one receiver's cursors lie
// together, so that polling for a message from any rank touches few pages.
//
// Protocol. Only the sender advances `written`, after copying bytes in, and
// only the receiver advances `read`, after copying them out. `written` is
// never more than kRingBytes ahead of `read`. Both sides round every advance up
// to whole cache lines, so that a payload that follows a message header is
// aligned. They skip the same padding because Links requires both ends to
// divide the stream into calls at the same places.
//
// Ordering. A cursor's store publishes the copy before it. Stores, and loads of
// the other side's cursor, are sequentially consistent, as EventCount requires.
// A side's load of its own cursor is relaxed, since no one else writes it.
//
// Thread-compatible. Each rank has its own Rings over the same memory.
class Rings final : public Links {
 public:
  // Returns the size of the shared memory for a group of `ranks` ranks.
  static size_t MemoryBytes(int ranks);

  // `memory` has MemoryBytes() bytes that start as zeros. `channel` supplies
  // the event count and the failed and closed flags. Both must outlive this
  // object.
  Rings(std::byte* memory, const Channel& channel);

  // Copies a prefix of `bytes` to the ring buffer for `peer`, and returns its
  // length. Returns 0 if the buffer is full, the peer has closed or the group
  // has failed.
  size_t Write(int peer, Bytes bytes, Bytes next) override;

  // Fills a prefix of `bytes` from the ring buffer that `peer` writes, and
  // returns its length. Returns 0 if the buffer is empty.
  size_t Read(int peer, Bytes bytes) override;

  bool HasEnded(int peer, bool /*sends*/) const override {
    return channel_.HasClosed(peer);
  }

 private:
  // The capacity of each ring buffer.
  static constexpr size_t kRingBytes = size_t{256} << 10;

  // The most that one call copies. The receiver can then start on one piece of
  // a large message while the sender writes the next.
  static constexpr size_t kMaxPieceBytes = size_t{32} << 10;

  // The total bytes, padding included, that have entered and left one ring
  // buffer. Each cursor has a pair of cache lines to itself, to avoid false
  // sharing.
  struct Cursors {
    alignas(128) std::atomic<uint64_t> written;
    alignas(128) std::atomic<uint64_t> read;
  };

  // Returns the offset of the first ring buffer in the shared memory.
  static size_t RingsOffset(int ranks);

  // Returns the index of the cursors and ring buffer for that pair of ranks.
  size_t IndexOf(int from, int to) const {
    return static_cast<size_t>(to) * channel_.ranks() + from;
  }

  const Channel& channel_;
  Cursors* const cursors_;
  std::byte* const rings_;
  // Indexed by peer: its `read` cursor when this rank last loaded it. That load
  // moves a cache line between cores, so Write repeats it only when the buffer
  // appears to lack room.
  std::vector<uint64_t> cached_read_cursors_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_RINGS_H_
