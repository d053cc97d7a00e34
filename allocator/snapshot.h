#ifndef TANDEM_ALLOCATOR_SNAPSHOT_H_
#define TANDEM_ALLOCATOR_SNAPSHOT_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tandem/allocator/trace.h"

namespace tandem::allocator {

// The layout of a CachingAllocator's memory at one moment, like
// torch.cuda.memory._snapshot().
struct Snapshot {
  enum class State {
    kLive,     // Allocated, and not yet freed.
    kPending,  // A deferred free: another stream may still use the block.
    kFree,     // Cached for reuse.
  };

  struct Block {
    uintptr_t address;
    size_t bytes;            // Including the padding for alignment.
    size_t requested_bytes;  // Zero unless the block is live.
    State state;
  };

  // A contiguous run of pages that have memory behind them. Its blocks are in
  // order of address, and cover it with no gaps.
  struct Segment {
    uintptr_t address;
    size_t bytes;
    std::vector<Block> blocks;
  };

  // Returns the contents of a pickle file that PyTorch's memory viewer
  // (torch.cuda._memory_viz) opens.
  std::string ToPickle() const;

  // In order of address.
  std::vector<Segment> segments;
  // The events recorded so far. Empty unless the allocator is recording.
  Trace trace;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_SNAPSHOT_H_
