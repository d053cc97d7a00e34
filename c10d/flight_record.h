// The flight record: a rank's most recent operations, for finding out why a job
// failed or is slow. ProcessGroup::flight_record() returns one, and the
// functions here write it as a trace.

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

// One operation in a flight record.
struct OperationRecord {
  // An operation is kWaiting until its backend has begun it.
  enum class State : uint8_t { kWaiting, kRunning, kSucceeded, kFailed };

  Signature signature;  // Includes the sequence number and the kind.

  // The size of a collective's larger tensor, or the total of all transfers.
  uint64_t bytes = 0;

  // The other rank of a single send or receive. Negative if there is none, or
  // if it is not known yet.
  int peer = -1;

  State state = State::kWaiting;

  // When the call that issued the operation returned, in nanoseconds since
  // 1970. An operation that finished during that call has the same time here
  // and below, which may be a microsecond or two early.
  int64_t issued_nanos = 0;

  // When the operation became final or, if it is pending, when the record was
  // taken, on the same clock.
  int64_t ended_nanos = 0;
};

// A snapshot of one rank's operations on one group.
struct FlightRecord {
  // How many finished operations a group remembers.
  static constexpr size_t kLength = 256;

  Member self;  // The rank that the record is from.

  // The finished operations in the order in which they ended, followed by the
  // pending ones.
  std::vector<OperationRecord> operations;

  absl::Status failure;  // The group's failure, or OK.
};

// Returns `records` as JSON in Chrome's trace format, which Perfetto opens,
// with a track for each rank.
std::string ToChromeTrace(absl::Span<const FlightRecord> records);

// Adds a rank's track to the trace file at `path`, creating the file if there
// is none. All ranks may call it at once, and the file is a valid trace after
// each call. It refuses a file that holds anything but such a trace.
absl::Status AddToChromeTrace(const std::string& path,
                              const FlightRecord& record);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FLIGHT_RECORD_H_
