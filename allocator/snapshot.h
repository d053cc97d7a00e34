#ifndef TANDEM_ALLOCATOR_SNAPSHOT_H_
#define TANDEM_ALLOCATOR_SNAPSHOT_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tandem/allocator/trace.h"

namespace tandem::allocator {

// Where an allocator's memory is at one moment.
struct Snapshot {
  enum class State {
    kLive,
    kPending,  // Freed, and withheld because another stream still uses it.
    kFree,
  };

  struct Block {
    uintptr_t address;
    size_t bytes;
    size_t requested_bytes;  // Zero unless it is live.
    State state;
  };

  // A run of pages that have memory. Its blocks are in order, and fill it.
  struct Segment {
    uintptr_t address;
    size_t bytes;
    std::vector<Block> blocks;
  };

  // For Tandem's own components. Lays out `taken` blocks, which lie inside
  // `runs` of pages, with free blocks between them. The runs are in order, and
  // have no blocks yet.
  static std::vector<Segment> Arrange(std::vector<Segment> runs,
                                      std::vector<Block> taken);

  // As the file that PyTorch's memory viewer opens.
  std::string ToPickle() const;

  std::vector<Segment> segments;
  Trace trace;  // So far, if the allocator is recording.
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_SNAPSHOT_H_
