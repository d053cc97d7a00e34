// What the optimizers share with each other, and with the sharded optimizer of
// autograd/ddp, which applies one to parts of its parameters.

#ifndef TANDEM_AUTOGRAD_OPTIM_OPTIMIZER_ACCESS_H_
#define TANDEM_AUTOGRAD_OPTIM_OPTIMIZER_ACCESS_H_

#include <cstddef>
#include <limits>
#include <string>
#include <vector>

#include "tandem/autograd/optimizers.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

// Fails unless 0 <= `value` < `limit`, and so for a NaN.
inline absl::Status CheckRange(
    const char* name, double value,
    double limit = std::numeric_limits<double>::infinity()) {
  if (value >= 0 && value < limit) return absl::OkStatus();
  return InvalidArgument("%s must be at least 0 and less than %g, and is %g",
                         name, limit, value);
}

// Reaches the private members of an Optimizer, whose comments describe them.
class OptimizerAccess {
 public:
  explicit OptimizerAccess(const Optimizer& optimizer)
      : optimizer_(optimizer) {}

  const char* name() const { return optimizer_.name_; }
  bool IsElementwise() const { return optimizer_.IsElementwise(); }
  absl::Status Check() const { return optimizer_.Check(); }

  const std::vector<std::vector<Tensor>>& states() const {
    return optimizer_.states_;
  }
  absl::StatusOr<std::vector<Tensor>> NewState(const Tensor& value) const {
    return optimizer_.NewState(value);
  }
  std::string StateName(size_t index) const {
    return optimizer_.StateName(index);
  }

  absl::Status UpdateParameter(size_t index, const Tensor& value,
                               const Tensor& grad,
                               absl::Span<const Tensor> state) const {
    return optimizer_.UpdateParameter(index, value, grad, state);
  }

 private:
  const Optimizer& optimizer_;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPTIM_OPTIMIZER_ACCESS_H_
