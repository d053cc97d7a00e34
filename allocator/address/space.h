#ifndef TANDEM_ALLOCATOR_ADDRESS_SPACE_H_
#define TANDEM_ALLOCATOR_ADDRESS_SPACE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/allocator/address/ranges.h"
#include "tandem/allocator/address/spin_lock.h"
#include "tandem/allocator/streams/stream_order.h"
#include "tandem/core/backing.h"

namespace tandem::allocator {

// Converts an address, such as a Range's offset, to a pointer.
inline std::byte* ToPointer(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(address);
}

// Manages an allocator's addresses and the memory behind them: it chooses where
// a block goes, takes memory from the backing, enforces the limit and returns
// unused memory. Each kind of Backing has an implementation: see NewPagedSpace
// and NewSegmentedSpace. The offset of a Range is its address.
//
// Addresses are divided into two zones, one for small blocks and a main one, so
// that a long-lived small block cannot split the holes that large ones need.
//
// The caller holds the allocator's lock for every call. Grow and Trim release
// the lock while they call the backing, which may wait for the whole device, so
// other threads may take and free cached ranges meanwhile. The caller must let
// only one Grow or Trim run at a time.
class Space {
 public:
  using Range = Ranges::Range;
  using RunVisitor = absl::FunctionRef<void(uintptr_t begin, uintptr_t end)>;

  // Returns unused memory to the backing until at most `keep_bytes` are
  // reserved, or no unused memory is left.
  using Trimmer = absl::FunctionRef<void(size_t keep_bytes)>;

  virtual ~Space() = default;

  size_t limit_bytes() const { return limit_bytes_; }
  // Returns the granularity in bytes at which the backing gives memory.
  size_t unit() const { return unit_; }
  // Returns how much memory has been taken from the backing and not returned.
  size_t reserved_bytes() const { return reserved_bytes_; }
  size_t peak_reserved_bytes() const { return peak_reserved_bytes_; }
  size_t backing_calls() const { return backing_calls_; }

  // Takes `size` free bytes that already have memory behind them. Returns null
  // if it finds none. Never calls the backing.
  virtual Range* TakeCached(size_t size) = 0;

  // Takes `size` free bytes, and asks the backing for any memory that they
  // lack. Calls `trim` to make room if the limit or the backing requires it.
  // Returns null if the bytes do not fit the limit, and an error if the backing
  // refuses.
  virtual absl::StatusOr<Range*> Grow(size_t size, Trimmer trim) = 0;

  // Returns free memory to the backing until at most `keep_bytes` are reserved.
  // Keeps the bytes on which `order` has pending uses.
  virtual void Trim(size_t keep_bytes, const StreamOrder& order) = 0;

  // Returns the size of the largest request that would fit without trimming.
  virtual size_t LargestFreeRun() const = 0;

  // Calls `visit` for each run of addresses that has memory behind it, in
  // ascending order.
  virtual void ForEachBackedRun(RunVisitor visit) const = 0;

 protected:
  // The size of the largest block that counts as small.
  static constexpr size_t kMaxSmallBytes = size_t{1} << 20;

  Space(size_t limit_bytes, size_t unit, SpinLock& lock)
      : limit_bytes_(limit_bytes), unit_(unit), lock_(lock) {}

  // Returns how much more memory the limit allows, rounded down to whole units.
  size_t headroom_bytes() const {
    return (limit_bytes_ - reserved_bytes_) / unit_ * unit_;
  }

  // Returns whether `bytes` more memory fit the limit, after calling `trim` if
  // they do not fit at first.
  bool MakeRoom(size_t bytes, Trimmer trim) const {
    if (bytes <= limit_bytes_ && bytes > headroom_bytes()) {
      trim(limit_bytes_ - bytes);
    }
    return bytes <= headroom_bytes();
  }

  // CountTaken and CountReturned update the counters for one call to the
  // backing.
  void CountTaken(size_t bytes) {
    reserved_bytes_ += bytes;
    peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes_);
    ++backing_calls_;
  }
  void CountReturned(size_t bytes) {
    reserved_bytes_ -= bytes;
    ++backing_calls_;
  }

  // Releases the allocator's lock, runs `call`, takes the lock again, and
  // returns the call's result.
  template <typename F>
  auto WithoutLock(F call) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    lock_.unlock();
    const absl::Cleanup relock = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      lock_.lock();
    };
    return call();
  }

 private:
  const size_t limit_bytes_;
  const size_t unit_;
  // The allocator's lock. A Space can outlive it (see ~Arena), so destructors
  // must not use it.
  SpinLock& lock_;
  size_t reserved_bytes_ = 0;
  size_t peak_reserved_bytes_ = 0;
  size_t backing_calls_ = 0;
};

// Returns a Space that commits and releases the pages of one address range.
std::unique_ptr<Space> NewPagedSpace(std::shared_ptr<PagedBacking> backing,
                                     size_t limit_bytes, SpinLock& lock);

// Returns a Space that allocates and frees whole segments. It refuses a segment
// that does not start at a multiple of `alignment`.
std::unique_ptr<Space> NewSegmentedSpace(
    std::shared_ptr<SegmentBacking> backing, size_t limit_bytes,
    size_t alignment, SpinLock& lock);

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ADDRESS_SPACE_H_
