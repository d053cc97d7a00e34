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

// The allocator's bytes after one step.
struct Level {
  size_t live;
  size_t reserved;
};

struct Outcome {
  // Peak live bytes over peak reserved bytes; 1 if nothing was reserved.
  double efficiency() const {
    return stats.peak_reserved_bytes == 0
               ? 1
               : static_cast<double>(stats.peak_live_bytes) /
                     static_cast<double>(stats.peak_reserved_bytes);
  }

  allocator::Stats stats;
  std::vector<Level> levels;  // One for each step that ran.
  absl::Status shortage;  // Names the line that ran out of memory, if one did.
};

// Runs `script` on the real allocator, over addresses with no memory behind
// them. They come in pages, or in `segments`. It may hold 32 TiB at most.
absl::StatusOr<Outcome> Replay(const Script& script,
                               std::optional<size_t> limit_bytes,
                               bool segments = false);

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_REPLAY_H_
