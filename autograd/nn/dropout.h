// What Dropout shares with attention, which drops its weights.

#ifndef TANDEM_AUTOGRAD_NN_DROPOUT_H_
#define TANDEM_AUTOGRAD_NN_DROPOUT_H_

#include "absl/status/status.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/kernels/nn/dropout.h"

namespace tandem::autograd::nn {

// Fails unless `probability` is from 0 to 1.
absl::Status CheckDropoutProbability(double probability);

// Applies `mask` to the elements of `x`, numbered in row-major order. This is
// linear in `x`, and so is its own derivative.
Variable ApplyMask(const Variable& x, kernels::DropoutMask mask);

}  // namespace tandem::autograd::nn

#endif  // TANDEM_AUTOGRAD_NN_DROPOUT_H_
