// Implements Deadline and Stopwatch, from core/deadline.h.

#include "tandem/core/deadline.h"

#include <algorithm>
#include <chrono>

namespace tandem {
namespace {

// Reads the monotonic clock.
int64_t NowNanos() {
  return std::chrono::nanoseconds(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

}  // namespace

Deadline Deadline::After(absl::Duration timeout) {
  const int64_t now = NowNanos();
  // The upper bound makes a huge timeout give Never() instead of overflowing.
  return Deadline(now + std::clamp<int64_t>(absl::ToInt64Nanoseconds(timeout),
                                            0, kNever - now));
}

absl::Duration Deadline::Remaining() const {
  if (nanos_ == kNever) return absl::InfiniteDuration();
  return absl::Nanoseconds(std::max<int64_t>(nanos_ - NowNanos(), 0));
}

int Deadline::RemainingPollMillis() const {
  if (nanos_ == kNever) return -1;
  const int64_t millis =
      absl::ToInt64Milliseconds(absl::Ceil(Remaining(), absl::Milliseconds(1)));
  return static_cast<int>(
      std::min<int64_t>(millis, std::numeric_limits<int>::max()));
}

Stopwatch::Stopwatch() : start_nanos_(NowNanos()) {}

absl::Duration Stopwatch::Elapsed() const {
  return absl::Nanoseconds(NowNanos() - start_nanos_);
}

}  // namespace tandem
