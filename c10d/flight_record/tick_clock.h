#ifndef TANDEM_C10D_FLIGHT_RECORD_TICK_CLOCK_H_
#define TANDEM_C10D_FLIGHT_RECORD_TICK_CLOCK_H_

#include <cstdint>

#include "absl/time/clock.h"
#include "absl/types/span.h"
#include "tandem/c10d/flight_record.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// The clock of the flight record. Asking the system for the time twice would
// take a quarter of a small allreduce, since each reading waits for all earlier
// loads. So operations note the processor's time-stamp counter ("ticks"), and
// the ticks are converted to times only when the record is read.
//
// Thread-safe.
class TickClock {
 public:
  // Returns the current tick count. On processors other than x86-64, a tick is
  // a nanosecond of the system clock.
  static int64_t Now() {
#ifdef __x86_64__
    return static_cast<int64_t>(__builtin_ia32_rdtsc());
#else
    return absl::GetCurrentTimeNanos();
#endif
  }

  // Replaces the ticks in `records` with nanoseconds since 1970. All of them
  // must have been noted since this object was constructed.
  void Convert(absl::Span<OperationRecord> records) const;

 private:
  // Readings of three clocks, taken at the same moment.
  struct Sample {
    int64_t ticks;
    // Since construction. This clock gives the rate of the ticks, because
    // unlike the system clock it cannot be set.
    absl::Duration elapsed;
    int64_t nanos;  // The system clock, since 1970.
  };

  // Reads the three clocks. It keeps the quickest of a few tries, since the
  // thread may be preempted between two readings.
  Sample TakeSample() const;

  const Stopwatch stopwatch_;
  const Sample start_ = TakeSample();
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FLIGHT_RECORD_TICK_CLOCK_H_
