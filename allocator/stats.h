#ifndef TANDEM_ALLOCATOR_STATS_H_
#define TANDEM_ALLOCATOR_STATS_H_

#include <cstddef>

namespace tandem::allocator {

struct Stats {
  // Bytes in blocks that have a handle, as requested.
  size_t live_bytes = 0;
  size_t peak_live_bytes = 0;
  // Bytes held from the backing.
  size_t reserved_bytes = 0;
  size_t peak_reserved_bytes = 0;
  // Times that memory was taken from the backing or returned to it.
  size_t backing_calls = 0;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_STATS_H_
