#ifndef TANDEM_ALLOCATOR_CACHE_IDLE_RANGES_H_
#define TANDEM_ALLOCATOR_CACHE_IDLE_RANGES_H_

#include <array>
#include <cstddef>
#include <utility>

#include "tandem/allocator/address/ranges.h"

namespace tandem::allocator {

// Keeps small freed ranges for later requests of exactly their size. Such a
// request and its free then skip the search, the split and the merge that
// Ranges would do. The ranges stay taken there until FreeAll, so their owner
// must call that before it concludes that memory is in use.
//
// Thread-compatible.
class IdleRanges {
 public:
  using Range = Ranges::Range;

  // Removes and returns the newest range of `size` bytes, or null if there is
  // none.
  Range* Take(size_t size) {
    if (size > kMaxBytes || StackFor(size) == nullptr) return nullptr;
    --count_;
    Range*& top = StackFor(size);
    return std::exchange(top, top->next_);
  }

  // Keeps `range`, which no stream uses, or frees it if it is large.
  void KeepOrFree(Range* range) {
    if (range->size() > kMaxBytes) return range->Free();
    if (count_ == kMaxCount) FreeAll();
    ++count_;
    range->next_ = std::exchange(StackFor(range->size()), range);
  }

  // Frees all the ranges, and returns whether there were any.
  [[gnu::noinline]] bool FreeAll() {
    const bool had_any = count_ > 0;
    for (size_t size = 0; count_ > 0; size += Ranges::kMinSize) {
      while (Range* const range = Take(size)) range->Free();
    }
    return had_any;
  }

 private:
  // With larger ranges, one of each size would fill the memory that is
  // reserved, and FreeAll would run all the time.
  static constexpr size_t kMaxBytes = size_t{8} << 10;

  // Bounds the time of FreeAll, which runs under the allocator's lock.
  static constexpr int kMaxCount = 1024;

  // `size` is a multiple of Ranges::kMinSize.
  Range*& StackFor(size_t size) { return stacks_[size / Ranges::kMinSize]; }

  // For each size, a list through Range::next_, newest first.
  std::array<Range*, kMaxBytes / Ranges::kMinSize + 1> stacks_ = {};
  int count_ = 0;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHE_IDLE_RANGES_H_
