#ifndef TANDEM_C10D_SCHEDULE_SPINNER_H_
#define TANDEM_C10D_SCHEDULE_SPINNER_H_

#include <sched.h>

#include <optional>

#include "absl/time/time.h"
#include "hwy/cache_control.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// Paces a loop that polls for something another core will do: first it spins,
// then it yields, and then it tells the caller to sleep.
//
// Waking a sleeping thread takes tens of microseconds, far longer than a small
// collective. Yielding costs a tenth of that, and lets a peer on the same core
// run.
//
// Thread-compatible.
class Spinner {
 public:
  // `yield_time` is how long to yield before sleeping. An `oversubscribed` rank
  // has no core of its own, so it does not spin: that could only delay the peer
  // that it waits for. A caller that `polls_in_bursts` polls for a
  // microsecond or so between calls to Pause, for as long as is_spinning().
  Spinner(bool oversubscribed, absl::Duration yield_time,
          bool polls_in_bursts = false)
      : max_spins_(oversubscribed    ? 0
                   : polls_in_bursts ? kBursts
                                     : kSpins),
        yield_time_(yield_time) {}

  // Returns whether the next Pause only spins.
  bool is_spinning() const { return spins_ < max_spins_; }

  // Spins or yields once and returns true, or returns false if the caller
  // should sleep instead.
  bool Pause() {
    if (is_spinning()) {
      ++spins_;
      hwy::Pause();
      return true;
    }
    if (!yield_until_) yield_until_ = Deadline::After(yield_time_);
    if (yield_until_->Expired()) return false;
    sched_yield();
    return true;
  }

  // Starts again from spinning. Call it when the loop has made progress.
  void Reset() {
    spins_ = 0;
    yield_until_.reset();
  }

 private:
  // Either takes several microseconds.
  static constexpr int kSpins = 200;
  static constexpr int kBursts = 4;

  const int max_spins_;
  const absl::Duration yield_time_;
  int spins_ = 0;
  std::optional<Deadline> yield_until_;  // Set at the first yield.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_SPINNER_H_
