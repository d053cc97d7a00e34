#ifndef TANDEM_C10D_SHM_CHANNEL_RINGS_H_
#define TANDEM_C10D_SHM_CHANNEL_RINGS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/shm/channel/channel.h"

namespace tandem::c10d::shm {

// Links through a ring buffer for each ordered pair of ranks. A pair that never
// sends takes addresses, but no memory.
//
// Thread-compatible.
class Rings final : public Links {
 public:
  // The bytes that `ranks` ranks need. They start as zeros.
  static size_t MemoryBytes(int ranks);

  Rings(std::byte* memory, const Channel& channel);

  size_t Write(int peer, Bytes bytes) override;
  size_t Read(int peer, Bytes bytes) override;
  bool HasEnded(int peer, bool /*sends*/) const override {
    return channel_.HasClosed(peer);
  }

 private:
  static constexpr size_t kRingBytes = size_t{256} << 10;

  // The most in one call, so that the reader starts while the writer goes on.
  static constexpr size_t kPieceBytes = size_t{32} << 10;

  // Bytes since the start. Each write takes whole cache lines, so that a
  // payload after an envelope is aligned. They lie apart from the rings, so
  // that looking for a message from any rank touches few pages.
  struct Cursors {
    alignas(128) std::atomic<uint64_t> written;
    alignas(128) std::atomic<uint64_t> read;
  };

  static size_t RingsOffset(int ranks);
  size_t IndexOf(int from, int to) const {
    return static_cast<size_t>(to) * channel_.ranks() + from;
  }

  const Channel& channel_;
  Cursors* const cursors_;
  std::byte* const rings_;
  // By peer: how far it had read when last asked. Asking moves a cache line.
  std::vector<uint64_t> known_read_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_RINGS_H_
