#ifndef TANDEM_AUTOGRAD_GRAD_CHECK_H_
#define TANDEM_AUTOGRAD_GRAD_CHECK_H_

#include <functional>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

struct GradCheckOptions {
  // The highest derivative to check: 2 also checks second derivatives, and so
  // on.
  int order = 1;

  // How far each element is moved in each direction. The defaults of `step` and
  // `tolerance` suit float64; for float32, try 1e-2 for both.
  double step = 1e-6;

  // A gradient passes if it is within tolerance * (1 + |estimate|) of the
  // numerical estimate.
  double tolerance = 1e-5;
};

// Compares the gradients of `function` with central differences, at copies of
// `inputs`. The error names the first element whose gradient differs.
//
// The function's result may have any shape: it is weighted by fixed random
// numbers and summed. `function` is called twice for each element of the
// inputs.
absl::Status GradCheck(
    const std::function<Variable(absl::Span<const Variable>)>& function,
    absl::Span<const Tensor> inputs, const GradCheckOptions& options = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAD_CHECK_H_
