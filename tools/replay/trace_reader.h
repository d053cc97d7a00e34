// Parses the CSV files that allocator::Trace::ToCsv, or another tool, has
// written.

#ifndef TANDEM_TOOLS_REPLAY_TRACE_READER_H_
#define TANDEM_TOOLS_REPLAY_TRACE_READER_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::replay {

// One allocation or free. The file's ids and stream names are replaced by
// indices, which count from 0 in order of appearance.
struct Step {
  size_t line;  // Where the row is in the file, for error messages.
  bool is_free;
  size_t block;   // Every allocation has an index of its own.
  size_t bytes;   // Set only for an allocation.
  size_t stream;  // Set only for an allocation.
};

// A trace that has been validated: every free is of a live block.
struct ParsedTrace {
  std::vector<Step> steps;
  size_t blocks = 0;   // The number of allocations.
  size_t streams = 0;  // The number of distinct streams.
};

// Parses the `content` of a trace file, in the format that
// docs/guides/allocator.md describes. An error in a row names its line.
absl::StatusOr<ParsedTrace> ParseTrace(std::string content);

}  // namespace tandem::replay

#endif  // TANDEM_TOOLS_REPLAY_TRACE_READER_H_
