#ifndef TANDEM_C10D_FLIGHT_RECORD_TICK_CLOCK_H_
#define TANDEM_C10D_FLIGHT_RECORD_TICK_CLOCK_H_

#include <cstdint>

#include "absl/time/clock.h"
#include "absl/types/span.h"
#include "tandem/c10d/flight_record.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// The clock of the flight record. Asking the system for the time twice would
// take a quarter of a small allreduce, since it waits for all earlier loads. So
// operations note the processor's counter, which is converted when they are
// read.
//
// Thread-safe.
class TickClock {
 public:
  static int64_t Now() {
#ifdef __x86_64__
    return static_cast<int64_t>(__builtin_ia32_rdtsc());
#else
    return absl::GetCurrentTimeNanos();
#endif
  }

  // Replaces the ticks in `records`, all noted since this object was made, by
  // nanoseconds since 1970.
  void Convert(absl::Span<OperationRecord> records) const;

 private:
  // One moment, by three clocks.
  struct Moment {
    int64_t ticks;
    absl::Duration elapsed;  // Gives the rate, since no one can set it.
    int64_t nanos;           // Since 1970.
  };

  Moment Observe() const;

  const Stopwatch stopwatch_;
  const Moment start_ = Observe();
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FLIGHT_RECORD_TICK_CLOCK_H_
