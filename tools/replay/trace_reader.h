#ifndef TANDEM_TOOLS_REPLAY_TRACE_READER_H_
#define TANDEM_TOOLS_REPLAY_TRACE_READER_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::replay {

// One row of a trace. Blocks and streams are numbered from 0 as they appear.
struct Step {
  size_t line;
  bool is_free;
  size_t block;
  size_t bytes;   // Of an allocation.
  size_t stream;  // Of an allocation.
};

struct Script {
  std::vector<Step> steps;
  size_t blocks = 0;
  size_t streams = 0;
};

// Reads a trace as docs/allocator.md describes it. An error names the line.
absl::StatusOr<Script> ParseTrace(std::string content);

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_TRACE_READER_H_
