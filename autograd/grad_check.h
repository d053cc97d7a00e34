#ifndef TANDEM_AUTOGRAD_GRAD_CHECK_H_
#define TANDEM_AUTOGRAD_GRAD_CHECK_H_

#include <functional>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

struct GradCheckOptions {
  // 2 also checks second derivatives, and so on.
  int order = 1;

  // These suit float64. For float32, try 1e-2 for each.
  double step = 1e-6;
  double tolerance = 1e-5;  // Absolute, and as much again relative.
};

// Compares the gradients of `function` with central differences, at copies of
// `inputs`, and names the first that differs.
//
// The result, of any shape, is weighted by fixed random numbers and summed. It
// calls `function` twice for each element of the inputs.
absl::Status GradCheck(
    const std::function<Variable(absl::Span<const Variable>)>& function,
    absl::Span<const Tensor> inputs, const GradCheckOptions& options = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAD_CHECK_H_
