#ifndef TANDEM_C10D_SCHEDULE_SPINNER_H_
#define TANDEM_C10D_SCHEDULE_SPINNER_H_

#include <sched.h>

#include <optional>

#include "absl/time/time.h"
#include "hwy/cache_control.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// Paces the start of a wait for another core: first it spins, then it yields,
// and then it tells the caller to sleep.
//
// Waking a sleeper takes tens of microseconds, far longer than a small
// collective. Yielding costs a tenth of that and lets a peer on this very core
// run.
class Spinner {
 public:
  // A `crowded` rank has no core of its own, so spinning could only delay the
  // peer that it waits for.
  Spinner(bool crowded, absl::Duration patience)
      : max_spins_(crowded ? 0 : kSpins), patience_(patience) {}

  // Returns false once the caller should sleep instead.
  bool Pause() {
    if (spins_ < max_spins_) {
      ++spins_;
      hwy::Pause();
      return true;
    }
    if (!yield_until_) yield_until_ = Deadline::After(patience_);
    if (yield_until_->Expired()) return false;
    sched_yield();
    return true;
  }

  // Starts a new wait.
  void Reset() {
    spins_ = 0;
    yield_until_.reset();
  }

 private:
  static constexpr int kSpins = 200;  // Several microseconds.

  const int max_spins_;
  const absl::Duration patience_;
  int spins_ = 0;
  std::optional<Deadline> yield_until_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_SPINNER_H_
