// Vector kernels on contiguous arrays of float or double. The instruction set
// is chosen at run time. An output may be one of the inputs.

#ifndef TANDEM_CORE_KERNELS_ELEMENTWISE_H_
#define TANDEM_CORE_KERNELS_ELEMENTWISE_H_

#include <cstddef>

namespace tandem::kernels {

// y += scale * x
void AddScaled(float scale, const float* x, float* y, size_t count);
void AddScaled(double scale, const double* x, double* y, size_t count);

// out = gate <= 0 ? 0 : x. With x as its own gate this is ReLU, which keeps
// NaN; with ReLU's result as the gate it is the derivative.
void Gate(const float* gate, const float* x, float* out, size_t count);
void Gate(const double* gate, const double* x, double* out, size_t count);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_ELEMENTWISE_H_
