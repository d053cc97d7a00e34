#include "tandem/autograd/sgd.h"

#include <cmath>
#include <optional>

#include "tandem/autograd/math.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

absl::Status Sgd::Step() {
  if (!std::isfinite(options_.learning_rate) || options_.learning_rate < 0) {
    return InvalidArgument(
        "Sgd: the learning rate must be finite and not negative, and is %g",
        options_.learning_rate);
  }
  TANDEM_RETURN_IF_ERROR(Annotate(checked_, "Sgd"));
  for (const Variable& parameter : parameters_) {
    if (const std::optional<Tensor> grad = parameter.grad()) {
      math::AddScaled(-options_.learning_rate, *grad, parameter.value());
    }
  }
  return absl::OkStatus();
}

void Sgd::ClearGrads() {
  for (const Variable& parameter : parameters_) parameter.ClearGrad();
}

}  // namespace tandem::autograd
