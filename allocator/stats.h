#ifndef TANDEM_ALLOCATOR_STATS_H_
#define TANDEM_ALLOCATOR_STATS_H_

#include <cstddef>

namespace tandem::allocator {

// The memory counters of a CachingAllocator. Peaks cover its whole life.
struct Stats {
  // The total requested size of the blocks that have not been freed. PyTorch
  // calls these bytes "requested".
  size_t live_bytes = 0;
  size_t peak_live_bytes = 0;
  // The memory taken from the backing and not yet returned, whether it is live
  // or cached.
  size_t reserved_bytes = 0;
  size_t peak_reserved_bytes = 0;
  // How many times memory was taken from the backing or returned to it.
  size_t backing_calls = 0;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_STATS_H_
