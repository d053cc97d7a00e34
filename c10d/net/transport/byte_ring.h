#ifndef TANDEM_C10D_NET_TRANSPORT_BYTE_RING_H_
#define TANDEM_C10D_NET_TRANSPORT_BYTE_RING_H_

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::net {

// One process's mapping of a ring buffer in a memory file, through which one
// process writes a stream of bytes and another reads it. Nothing here blocks or
// makes a system call once the ring is mapped.
//
// Move-only. One thread at a time may write, and one may read. The other
// methods are thread-safe.
class ByteRing {
 public:
  // Tells one end that the other must be woken when a cursor moves. The ring
  // does not wake it. An end that is going to sleep calls Set and then tries
  // the ring once more, and an end that has moved bytes calls Take. One of the
  // two then sees the other's change.
  class SleepFlag {
   public:
    // With `is_brief`, the end expects to poll the ring again within
    // microseconds, and will then clear the flag itself.
    void Set(bool is_brief = false) { state_.store(is_brief ? kBrief : kSet); }
    bool IsBrief() const { return state_.load() == kBrief; }

    // Clears the flag, and returns whether it was set.
    bool Take() {
      return state_.load() != kClear && state_.exchange(kClear) != kClear;
    }

   private:
    enum State : uint32_t { kClear, kSet, kBrief };

    std::atomic<State> state_;
  };

  // Creates the file of an empty ring of `capacity` bytes, a power of two.
  static absl::StatusOr<Fd> CreateFile(size_t capacity);

  // Maps a ring's file. Returns DataLoss if it has another capacity.
  static absl::StatusOr<ByteRing> Map(const Fd& file, size_t capacity);

  ByteRing() = default;

  // The other methods require this.
  bool is_mapped() const { return memory_.data() != nullptr; }

  // Write and Read move a prefix of `pieces`, and return its length, which may
  // be 0.
  size_t Write(absl::Span<const iovec> pieces) const;
  size_t Read(absl::Span<const iovec> pieces) const;

  bool HasBytes() const {
    return state().written.load() != state().read.load();
  }

  SleepFlag& reader_is_asleep() const { return state().reader_is_asleep; }
  SleepFlag& writer_is_asleep() const { return state().writer_is_asleep; }

 private:
  // The start of the file. All zeros is the initial state, and each field has a
  // cache line to itself.
  struct State {
    // How many bytes have been written to the ring, and read from it.
    alignas(64) std::atomic<uint64_t> written;
    alignas(64) std::atomic<uint64_t> read;
    alignas(64) SleepFlag reader_is_asleep;
    alignas(64) SleepFlag writer_is_asleep;
  };

  // Where the ring's bytes start in the file.
  static constexpr size_t kDataOffset = 4096;

  explicit ByteRing(Mapping memory) : memory_(std::move(memory)) {}

  State& state() const { return *reinterpret_cast<State*>(memory_.data()); }
  size_t capacity() const { return memory_.size() - kDataOffset; }

  // Copies a prefix of `pieces` to the ring or from it, until `cursor` reaches
  // `limit`. Returns its length.
  size_t Move(absl::Span<const iovec> pieces, bool writes,
              std::atomic<uint64_t>& cursor, uint64_t limit) const;

  Mapping memory_;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_TRANSPORT_BYTE_RING_H_
