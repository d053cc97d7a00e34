// What a rank has been doing lately, for finding out why a job failed or is
// slow.

#ifndef TANDEM_C10D_FLIGHT_RECORD_H_
#define TANDEM_C10D_FLIGHT_RECORD_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d {

struct OperationRecord {
  enum class State : uint8_t { kWaiting, kRunning, kSucceeded, kFailed };

  Signature signature;  // With its sequence number and kind.
  uint64_t bytes = 0;   // Of its larger tensor, or of all its messages.
  int peer = -1;        // Of a send or receive, if that is known.
  State state = State::kWaiting;
  // Since 1970: when the call that issued it returned, and when it became final
  // or the record was taken.
  int64_t issued_nanos = 0;
  int64_t ended_nanos = 0;
};

struct FlightRecord {
  // How many final operations a group remembers.
  static constexpr size_t kLength = 256;

  Member self;
  std::vector<OperationRecord>
      operations;        // As they ended, and then those pending.
  absl::Status failure;  // Of the group.
};

// As JSON in Chrome's trace format, which Perfetto opens, with a track for each
// rank.
std::string ToChromeTrace(absl::Span<const FlightRecord> records);

// Adds a rank's track to the trace in a file, and creates that if there is
// none. All ranks may do so at once, and the file is whole after each. A file
// that this did not write is refused.
absl::Status AddToChromeTrace(const std::string& path,
                              const FlightRecord& record);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FLIGHT_RECORD_H_
