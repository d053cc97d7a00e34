#ifndef TANDEM_ALLOCATOR_TRACE_H_
#define TANDEM_ALLOCATOR_TRACE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace tandem::allocator {

// One allocation or free of a block.
struct TraceEvent {
  bool is_free = false;
  uint64_t id = 0;   // Identifies the block; an allocator never reuses it.
  size_t bytes = 0;  // The block's requested size.
  uint64_t stream_id = 0;  // The stream that the block was allocated on.
  uintptr_t address = 0;
  int64_t microseconds = 0;  // The time since recording began.
};

// The allocations and frees between CachingAllocator::StartTrace and StopTrace.
// A trace starts with an allocation for each block that was already live, so it
// can always be replayed.
struct Trace {
  // Returns the trace in the CSV format that //tools/replay reads: see
  // docs/guides/allocator.md.
  std::string ToCsv() const;

  std::vector<TraceEvent> events;
  // How many events were left out because the trace was full.
  size_t dropped_events = 0;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_TRACE_H_
