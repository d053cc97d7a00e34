#include "tandem/c10d/flight_record/tick_clock.h"

#include <algorithm>
#include <limits>

namespace tandem::c10d {

void TickClock::Convert(absl::Span<OperationRecord> records) const {
  const Moment now = Observe();
  const auto age = static_cast<double>(now.ticks - start_.ticks);
  const double age_nanos =
      absl::ToDoubleNanoseconds(now.elapsed - start_.elapsed);
  // The bounds matter only where the cores' counters disagree.
  const auto to_nanos = [&](int64_t ticks) {
    const double share =
        static_cast<double>(now.ticks - ticks) / std::max(age, 1.0);
    return now.nanos -
           static_cast<int64_t>(std::clamp(share, 0.0, 1.0) * age_nanos);
  };
  for (OperationRecord& record : records) {
    record.issued_nanos = to_nanos(record.issued_nanos);
    record.ended_nanos =
        std::max(to_nanos(record.ended_nanos), record.issued_nanos);
  }
}

// The quickest of a few tries, since the thread may be preempted in one.
TickClock::Moment TickClock::Observe() const {
  Moment best = {};
  int64_t shortest = std::numeric_limits<int64_t>::max();
  for (int attempt = 0; attempt < 4; ++attempt) {
    const Moment moment = {Now(), stopwatch_.Elapsed(),
                           absl::GetCurrentTimeNanos()};
    if (const int64_t length = Now() - moment.ticks; length < shortest) {
      shortest = length;
      best = moment;
    }
  }
  return best;
}

}  // namespace tandem::c10d
