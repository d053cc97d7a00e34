#ifndef TANDEM_AUTOGRAD_GRAPH_FIRST_ERROR_H_
#define TANDEM_AUTOGRAD_GRAPH_FIRST_ERROR_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Finds the error that arose first, among those that some Variables carry.
//
// A failed Variable's extents are made up, so model code that uses them can
// cause further errors. Wherever errors meet, the oldest must therefore win,
// whatever the order of the operands.
class FirstError {
 public:
  // Keeps the error of `variable`, if it has one that is older than status().
  void Update(const Variable& variable) {
    const Variable::State& state = variable.state();
    if (!state.status.ok() && (status_.ok() || state.error_order < order_)) {
      status_ = state.status;
      order_ = state.error_order;
    }
  }

  // Keeps `error`, which has only just arisen, if there is no other.
  void Update(absl::Status error) { status_.Update(std::move(error)); }

  const absl::Status& status() const { return status_; }

  // Returns a failed Variable that carries status(), and keeps its age.
  Variable ToVariable(engine::Edge edge = {}) const {
    Variable failed = Variable::Failed(status_, std::move(edge));
    failed.state_->error_order = std::min(failed.state_->error_order, order_);
    return failed;
  }

 private:
  absl::Status status_;
  uint64_t order_ = UINT64_MAX;  // The State::error_order of `status_`.
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAPH_FIRST_ERROR_H_
