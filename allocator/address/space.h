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

inline std::byte* ToPointer(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(address);
}

// Free addresses and the memory behind them, for one kind of Backing. The
// offset of a Range is its address.
//
// Small blocks get a zone to themselves. One that lives long then cannot split
// the holes that large ones need.
//
// Every call is made under the allocator's lock. Grow and Trim release that
// while they call the backing, which may wait for the whole device; the caller
// lets only one of them run at a time.
class Space {
 public:
  using Range = Ranges::Range;
  using RunVisitor = absl::FunctionRef<void(uintptr_t begin, uintptr_t end)>;

  // Gives back unused memory until at most so many bytes are held.
  using Trimmer = absl::FunctionRef<void(size_t keep_bytes)>;

  virtual ~Space() = default;

  size_t limit_bytes() const { return limit_bytes_; }
  // What the backing gives at a time.
  size_t unit() const { return unit_; }
  size_t held_bytes() const { return held_bytes_; }
  size_t peak_held_bytes() const { return peak_held_bytes_; }
  size_t backing_calls() const { return backing_calls_; }

  // Takes `size` bytes that already have memory, or returns null.
  virtual Range* TakeCached(size_t size) = 0;

  // Takes them wherever the least memory must be added. Returns null if they do
  // not fit the limit, and an error if the backing refuses.
  virtual absl::StatusOr<Range*> Grow(size_t size, Trimmer trim) = 0;

  // Does a Trimmer's work, and spares the bytes on which `order` has uses.
  virtual void Trim(size_t keep_bytes, const StreamOrder& order) = 0;

  // The largest request that would fit without trimming.
  virtual size_t LargestFreeRun() const = 0;

  // Visits the runs of addresses that have memory, in ascending order.
  virtual void ForEachRun(RunVisitor visit) const = 0;

 protected:
  static constexpr size_t kMaxSmallBytes = size_t{1} << 20;

  Space(size_t limit_bytes, size_t unit, SpinLock& lock)
      : limit_bytes_(limit_bytes), unit_(unit), lock_(lock) {}

  size_t room() const { return (limit_bytes_ - held_bytes_) / unit_ * unit_; }

  // Returns whether `bytes` more fit the limit, after trimming if need be.
  bool MakeRoom(size_t bytes, Trimmer trim) const {
    if (bytes <= limit_bytes_ && bytes > room()) trim(limit_bytes_ - bytes);
    return bytes <= room();
  }

  // Each counts one call to the backing.
  void CountTaken(size_t bytes) {
    held_bytes_ += bytes;
    peak_held_bytes_ = std::max(peak_held_bytes_, held_bytes_);
    ++backing_calls_;
  }
  void CountReturned(size_t bytes) {
    held_bytes_ -= bytes;
    ++backing_calls_;
  }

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
  SpinLock& lock_;  // It may be gone by the time this is destroyed.
  size_t held_bytes_ = 0;
  size_t peak_held_bytes_ = 0;
  size_t backing_calls_ = 0;
};

std::unique_ptr<Space> NewPagedSpace(std::shared_ptr<PagedBacking> backing,
                                     size_t limit_bytes, SpinLock& lock);

// Refuses a segment that does not start at a multiple of `alignment`.
std::unique_ptr<Space> NewSegmentedSpace(
    std::shared_ptr<SegmentBacking> backing, size_t limit_bytes,
    size_t alignment, SpinLock& lock);

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ADDRESS_SPACE_H_
