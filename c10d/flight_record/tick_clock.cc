#include "tandem/c10d/flight_record/tick_clock.h"

#include <algorithm>
#include <limits>

namespace tandem::c10d {

void TickClock::Convert(absl::Span<OperationRecord> records) const {
  const Sample now = TakeSample();
  const auto age_ticks = static_cast<double>(now.ticks - start_.ticks);
  const double age_nanos =
      absl::ToDoubleNanoseconds(now.elapsed - start_.elapsed);
  // Interpolates between this object's construction and now. The clamp matters
  // only where the cores' counters disagree.
  const auto to_nanos = [&](int64_t ticks) {
    const double fraction_of_age =
        static_cast<double>(now.ticks - ticks) / std::max(age_ticks, 1.0);
    return now.nanos - static_cast<int64_t>(
                           std::clamp(fraction_of_age, 0.0, 1.0) * age_nanos);
  };
  for (OperationRecord& record : records) {
    record.issued_nanos = to_nanos(record.issued_nanos);
    record.ended_nanos =
        std::max(to_nanos(record.ended_nanos), record.issued_nanos);
  }
}

TickClock::Sample TickClock::TakeSample() const {
  Sample best = {};
  int64_t shortest = std::numeric_limits<int64_t>::max();
  for (int attempt = 0; attempt < 4; ++attempt) {
    const Sample sample = {Now(), stopwatch_.Elapsed(),
                           absl::GetCurrentTimeNanos()};
    if (const int64_t length = Now() - sample.ticks; length < shortest) {
      shortest = length;
      best = sample;
    }
  }
  return best;
}

}  // namespace tandem::c10d
