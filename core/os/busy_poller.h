#ifndef TANDEM_CORE_OS_BUSY_POLLER_H_
#define TANDEM_CORE_OS_BUSY_POLLER_H_

#include <sched.h>

#include <algorithm>

#include "absl/time/time.h"
#include "tandem/core/deadline.h"

namespace tandem {

// Keeps a thread looking for the next message for a short while before it
// sleeps, since waking an idle core takes longer than a request on one host.
//
// On a busy core the opposite holds: a yield gives away a whole time slice,
// where a sleeper would be woken at once. After such a yield it takes a rest.
//
// Thread-compatible.
class BusyPoller {
 public:
  explicit BusyPoller(absl::Duration length) : length_(length) {}

  // Says that a message is likely soon.
  void Begin() {
    if (rest_.Expired()) end_ = Deadline::After(length_);
  }

  // Lets other threads run, and returns whether to look again without sleeping.
  bool Continue() {
    if (end_.Expired()) return false;
    const Stopwatch away;
    sched_yield();
    if (const absl::Duration lost = away.Elapsed(); lost > kLongYield) {
      rest_ = Deadline::After(std::min(kRestFactor * lost, kLongestRest));
    }
    return true;
  }

 private:
  static constexpr absl::Duration kLongYield = absl::Microseconds(500);
  // So long yields take at most a twentieth of the time.
  static constexpr int kRestFactor = 20;
  static constexpr absl::Duration kLongestRest = absl::Milliseconds(100);

  const absl::Duration length_;
  Deadline end_ = Deadline::After(absl::ZeroDuration());
  Deadline rest_ = end_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_OS_BUSY_POLLER_H_
