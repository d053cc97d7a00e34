// Clipping by global norm, in two steps, between which ranks that hold
// different parts of the gradients can add their sums.

#ifndef TANDEM_AUTOGRAD_OPTIM_GRADIENT_NORM_H_
#define TANDEM_AUTOGRAD_OPTIM_GRADIENT_NORM_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Returns the sum of the squares of the elements, with the same bits on any
// machine and with any threads. A tensor on a device is copied to the CPU.
absl::StatusOr<double> SumOfSquares(const Tensor& tensor);

// Scales `gradients` as Optimizer::ClipGradientNorm does, and returns the norm.
// `squares` has the sum of the squares of each parameter's whole gradient.
absl::StatusOr<double> ScaleToNorm(absl::Span<const Tensor> gradients,
                                   double max_norm, const Variables& parameters,
                                   absl::Span<const double> squares);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPTIM_GRADIENT_NORM_H_
