#ifndef TANDEM_ALLOCATOR_TRACE_H_
#define TANDEM_ALLOCATOR_TRACE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace tandem::allocator {

// One allocation or release.
struct TraceEvent {
  bool is_free = false;
  uint64_t id = 0;         // Of the block. No two blocks have the same.
  size_t bytes = 0;        // As requested.
  uint64_t stream_id = 0;  // Of the stream that the block was allocated on.
  uintptr_t address = 0;
  int64_t microseconds = 0;  // Since recording began.
};

// What an allocator did while it was recording. It starts with the allocations
// of the blocks that were already live, so it can always be replayed.
struct Trace {
  // In the format that //tools/replay reads: see docs/allocator.md.
  std::string ToCsv() const;

  std::vector<TraceEvent> events;
  size_t dropped_events = 0;  // Those that came after it was full.
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_TRACE_H_
