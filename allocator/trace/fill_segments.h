#ifndef TANDEM_ALLOCATOR_TRACE_FILL_SEGMENTS_H_
#define TANDEM_ALLOCATOR_TRACE_FILL_SEGMENTS_H_

#include <vector>

#include "tandem/allocator/snapshot.h"

namespace tandem::allocator {

// Builds the segments of a Snapshot. `runs` are the runs of addresses that have
// memory, as segments with no blocks. Returns them with each of the `taken`
// blocks, which are live or deferred frees, in the run that contains it, and a
// free block in every gap.
//
// `runs` must be in order of address. `taken` may be in any order, but each of
// its blocks must lie inside a run.
std::vector<Snapshot::Segment> FillSegments(std::vector<Snapshot::Segment> runs,
                                            std::vector<Snapshot::Block> taken);

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_TRACE_FILL_SEGMENTS_H_
