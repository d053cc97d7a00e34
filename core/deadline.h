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
  static Deadline After(absl::Duration timeout);
  static constexpr Deadline Never() { return Deadline(kNever); }

  bool Expired() const { return Remaining() == absl::ZeroDuration(); }

  // Never negative; infinite for Never().
  absl::Duration Remaining() const;

  // The remaining time as poll() takes it: rounded up, or -1 for Never().
  int RemainingPollMillis() const;

  auto operator<=>(const Deadline&) const = default;

 private:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  explicit constexpr Deadline(int64_t nanos) : nanos_(nanos) {}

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
