#ifndef TANDEM_EXAMPLES_TRAIN_RECOVERY_H_
#define TANDEM_EXAMPLES_TRAIN_RECOVERY_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/deadline.h"

namespace example {

// Prints what happens to a job that heals, and measures how long it takes. The
// times count from the end of the last step before a failure, so they include
// the time to notice it.
class Recovery {
 public:
  // Call it after each step.
  void OnStep();

  // Call it when `group` is about to train from `step`. `cause` is the failure
  // of the group before, or OK.
  void OnNewGroup(const tandem::c10d::ProcessGroup& group, int64_t step,
                  const absl::Status& cause);

  // Sets `final_ranks`, and makes each time the longest that any rank of
  // `group` has seen. Every rank must call it.
  absl::Status Finish(const tandem::c10d::ProcessGroup& group);

  int final_ranks = 0;
  // The longest time from a failure until the next step had been made, and
  // until the job had all its ranks again. Each is 0 if that never happened.
  double recovery_seconds = 0;
  double full_size_seconds = 0;

 private:
  tandem::Stopwatch since_last_step_;
  bool has_failed_since_last_step_ = false;
  std::optional<tandem::Stopwatch> since_first_loss_;  // Empty at full size.
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_TRAIN_RECOVERY_H_
