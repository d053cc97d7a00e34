#ifndef TANDEM_CORE_OS_BACK_OFF_H_
#define TANDEM_CORE_OS_BACK_OFF_H_

#include <algorithm>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "tandem/core/deadline.h"

namespace tandem {

// Paces the retries of something that may soon succeed. Each pause is a fixed
// part of the time waited so far, within limits. Success is thus noticed only
// that much later, and yet a long wait takes few attempts.
//
// Thread-compatible.
class BackOff {
 public:
  // The wait starts now. A pause is the time waited divided by `divisor`, but
  // no less than `shortest` and no more than `longest`.
  BackOff(absl::Duration shortest, absl::Duration longest, int divisor = 4)
      : shortest_(shortest), longest_(longest), divisor_(divisor) {}

  absl::Duration NextPause() const {
    return std::clamp(waited_.Elapsed() / divisor_, shortest_, longest_);
  }

  // Sleeps for the next pause, or until `deadline` if that is sooner.
  void Sleep(Deadline deadline) const {
    absl::SleepFor(std::min(NextPause(), deadline.Remaining()));
  }

 private:
  absl::Duration shortest_;
  absl::Duration longest_;
  int divisor_;
  Stopwatch waited_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_OS_BACK_OFF_H_
