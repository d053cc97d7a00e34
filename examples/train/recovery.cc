#include "recovery.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "tandem/core/status.h"

namespace example {

void Recovery::OnStep() {
  if (std::exchange(has_failed_since_last_step_, false)) {
    recovery_seconds = std::max(
        recovery_seconds, absl::ToDoubleSeconds(since_last_step_.Elapsed()));
  }
  since_last_step_ = {};
}

void Recovery::OnNewGroup(const tandem::c10d::ProcessGroup& group, int64_t step,
                          const absl::Status& cause) {
  has_failed_since_last_step_ |= !cause.ok();
  if (!cause.ok() && !since_first_loss_) since_first_loss_ = since_last_step_;
  if (since_first_loss_ && group.size() >= group.initial_size()) {
    full_size_seconds = std::max(
        full_size_seconds, absl::ToDoubleSeconds(since_first_loss_->Elapsed()));
    since_first_loss_.reset();
  }
  if (group.rank() != 0) return;
  if (!cause.ok()) absl::PrintF("regrouped after this: %s\n", cause.message());
  absl::PrintF("a group of %d trains from step %d\n", group.size(), step);
  std::fflush(stdout);
}

absl::Status Recovery::Finish(const tandem::c10d::ProcessGroup& group) {
  // A failed collective leaves its tensor unspecified, so it gets a copy.
  std::array<double, 2> times = {recovery_seconds, full_size_seconds};
  TANDEM_RETURN_IF_ERROR(
      group
          .AllReduce(tandem::Tensor::Borrow(absl::MakeSpan(times)),
                     tandem::ReduceOp::kMax)
          .Wait());
  recovery_seconds = times[0];
  full_size_seconds = times[1];
  final_ranks = group.size();
  return absl::OkStatus();
}

}  // namespace example
