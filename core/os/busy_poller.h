#ifndef TANDEM_CORE_OS_BUSY_POLLER_H_
#define TANDEM_CORE_OS_BUSY_POLLER_H_

#include <sched.h>

#include <algorithm>

#include "absl/time/time.h"
#include "tandem/core/deadline.h"
#include "tandem/core/os/limits.h"

namespace tandem {

// Decides for how long a thread polls for its next message before it sleeps. A
// short spell of polling pays, since waking an idle core takes longer than a
// whole request on one host.
//
//   busy_poller.StartPolling();
//   while (!HasMessage() && busy_poller.YieldAndKeepPolling()) {}
//   if (!HasMessage()) SleepUntilMessage();
//
// On a busy core the opposite holds: yielding between polls gives away a whole
// time slice, whereas a sleeping thread would be woken at once. So after a
// yield that took long, the poller backs off: for a while, StartPolling does
// nothing.
//
// Under a CPU quota, polling also uses up time that the thread which is to send
// the message needs, on however many idle cores. So with a quota of less than
// two cores there is no polling.
//
// Thread-compatible.
class BusyPoller {
 public:
  // `duration` is how long polling lasts after each call to StartPolling.
  explicit BusyPoller(absl::Duration duration)
      : duration_(TightestCpuQuota() < 2 ? absl::ZeroDuration() : duration) {}

  // Starts or extends a spell of polling, unless the poller is backing off.
  // Returns whether it did. Call it when a message is likely to come soon.
  bool StartPolling() {
    if (!back_off_until_.Expired()) return false;
    poll_until_ = Deadline::After(duration_);
    return true;
  }

  // Returns false if the spell is over, and the caller should sleep. Otherwise
  // yields to other threads and returns true, and the caller should poll again.
  bool YieldAndKeepPolling() {
    if (poll_until_.Expired()) return false;
    const Stopwatch yield_timer;
    sched_yield();
    if (const absl::Duration yield_time = yield_timer.Elapsed();
        yield_time > kLongYield) {
      BackOff(yield_time);
    }
    return true;
  }

 private:
  void BackOff(absl::Duration yield_time) {
    // If the core was busy again soon after the last back-off, it most likely
    // stayed busy throughout.
    const absl::Duration shortest =
        doubles_until_.Expired() ? absl::ZeroDuration() : 2 * back_off_;
    back_off_ =
        std::min(std::max(kBackOffFactor * yield_time, shortest), kMaxBackOff);
    back_off_until_ = Deadline::After(back_off_);
    doubles_until_ = Deadline::After(back_off_ + back_off_ / 4);
  }

  // A yield that takes longer than this shows that the core is busy.
  static constexpr absl::Duration kLongYield = absl::Microseconds(500);
  // A back-off lasts this many times as long as the yield that caused it, and
  // doubles while the core stays busy, up to kMaxBackOff.
  static constexpr int kBackOffFactor = 20;
  static constexpr absl::Duration kMaxBackOff = absl::Milliseconds(500);

  const absl::Duration duration_;
  Deadline poll_until_ = Deadline::After(absl::ZeroDuration());
  absl::Duration back_off_;  // The length of the latest back-off.
  Deadline back_off_until_ = poll_until_;
  // A long yield before this time doubles the back-off.
  Deadline doubles_until_ = poll_until_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_OS_BUSY_POLLER_H_
