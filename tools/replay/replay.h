// Replays a trace on the caching allocator, to see how much memory it needs.

#ifndef TANDEM_TOOLS_REPLAY_REPLAY_H_
#define TANDEM_TOOLS_REPLAY_REPLAY_H_

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/allocator/stats.h"
#include "tandem/tools/replay/trace_reader.h"

namespace tandem::replay {

// The allocator's live and reserved bytes after one step of a trace.
struct MemoryUsage {
  size_t live;
  size_t reserved;
};

// What a replay measured.
struct ReplayResult {
  // Returns the peak live bytes divided by the peak reserved bytes, or 1 if
  // nothing was reserved.
  double efficiency() const {
    return stats.peak_reserved_bytes == 0
               ? 1
               : static_cast<double>(stats.peak_live_bytes) /
                     static_cast<double>(stats.peak_reserved_bytes);
  }

  // The allocator's counters after the last step.
  allocator::Stats stats;
  // One entry for each step that succeeded.
  std::vector<MemoryUsage> usage;
  // The error, with its line number, of the allocation that stopped the replay.
  // OK if the whole trace ran.
  absl::Status out_of_memory;
};

// Runs `trace` on a real CachingAllocator whose addresses have no memory behind
// them. The backing gives pages, or with `segments` whole segments as
// cudaMalloc does. The limit is `limit_bytes`, and at most 32 TiB.
//
// Running out of memory is not an error here: see ReplayResult::out_of_memory.
absl::StatusOr<ReplayResult> Replay(const ParsedTrace& trace,
                                    std::optional<size_t> limit_bytes,
                                    bool segments = false);

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_REPLAY_H_
