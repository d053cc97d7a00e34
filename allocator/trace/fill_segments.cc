#include "tandem/allocator/trace/fill_segments.h"

#include <algorithm>
#include <cstdint>

namespace tandem::allocator {

std::vector<Snapshot::Segment> FillSegments(
    std::vector<Snapshot::Segment> runs, std::vector<Snapshot::Block> taken) {
  std::ranges::sort(taken, {}, &Snapshot::Block::address);
  auto next = taken.begin();
  for (Snapshot::Segment& segment : runs) {
    // The address up to which the segment has been covered with blocks.
    uintptr_t filled = segment.address;
    const auto fill_to = [&](uintptr_t end) {
      if (filled < end) {
        segment.blocks.push_back(
            {filled, end - filled, 0, Snapshot::State::kFree});
      }
    };
    for (;
         next != taken.end() && next->address < segment.address + segment.bytes;
         ++next) {
      fill_to(next->address);
      segment.blocks.push_back(*next);
      filled = next->address + next->bytes;
    }
    fill_to(segment.address + segment.bytes);
  }
  return runs;
}

}  // namespace tandem::allocator
