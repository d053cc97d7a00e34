// Activation functions and their backward steps, on contiguous arrays.

#ifndef TANDEM_CORE_KERNELS_NN_ACTIVATIONS_H_
#define TANDEM_CORE_KERNELS_NN_ACTIVATIONS_H_

#include <cstddef>

namespace tandem::kernels {

enum class Activation {
  kGelu,      // x times the cumulative normal distribution at x.
  kGeluTanh,  // The approximation of that by a hyperbolic tangent.
  kSilu,      // x times the sigmoid of x.
};

// Sets `out` to the activation of each element of `x`. At an infinity, it and
// its derivative have their limits. `out` must not overlap `x`.
void Activate(Activation activation, const float* x, float* out, size_t count);

// Sets `out` to `gradient` times the activation's derivative at `x`. `out` must
// overlap neither.
void ActivateBackward(Activation activation, const float* x,
                      const float* gradient, float* out, size_t count);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_NN_ACTIVATIONS_H_
