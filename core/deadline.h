// Deadlines and elapsed time, on the monotonic clock.

#ifndef TANDEM_CORE_DEADLINE_H_
#define TANDEM_CORE_DEADLINE_H_

#include <compare>
#include <cstdint>
#include <limits>

#include "absl/time/time.h"

namespace tandem {

// The moment at which a wait gives up. It is on the monotonic clock, so setting
// the time of day neither fires nor delays it. A plain value.
class Deadline {
 public:
  // Returns the moment `timeout` from now. A zero or negative timeout gives an
  // expired deadline, and an infinite one gives Never().
  static Deadline After(absl::Duration timeout);

  static constexpr Deadline Never() { return Deadline(kNever); }

  bool Expired() const { return Remaining() == absl::ZeroDuration(); }

  // Returns the time left: zero once expired, and infinite for Never().
  absl::Duration Remaining() const;

  // Returns the time left in the form that poll() takes: milliseconds, rounded
  // up, or -1 for Never().
  int RemainingPollMillis() const;

  auto operator<=>(const Deadline&) const = default;

 private:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  explicit constexpr Deadline(int64_t nanos) : nanos_(nanos) {}

  // The reading of the monotonic clock at the deadline, or kNever.
  int64_t nanos_;
};

// Measures elapsed time on the monotonic clock, from its construction. A plain
// value.
class Stopwatch {
 public:
  Stopwatch();
  absl::Duration Elapsed() const;

 private:
  int64_t start_nanos_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_DEADLINE_H_
