// Vector kernels on contiguous arrays. The instruction set is chosen at run
// time. An output may be one of the inputs.

#ifndef TANDEM_CORE_KERNELS_CPU_ELEMENTWISE_H_
#define TANDEM_CORE_KERNELS_CPU_ELEMENTWISE_H_

#include <cstddef>

#include "tandem/core/dtype.h"

namespace tandem::kernels {

// Computes out = alpha * x + beta * y.
void Linear(float alpha, const float* x, float beta, const float* y, float* out,
            size_t count);
void Linear(double alpha, const double* x, double beta, const double* y,
            double* out, size_t count);

// Computes out = alpha * x + constant.
void Affine(float alpha, const float* x, float constant, float* out,
            size_t count);
void Affine(double alpha, const double* x, double constant, double* out,
            size_t count);

// Computes out = x * y.
void Multiply(const float* x, const float* y, float* out, size_t count);
void Multiply(const double* x, const double* y, double* out, size_t count);

// Computes out = (gate <= 0 ? 0 : x). With x as its own gate this is ReLU,
// which keeps NaN. With ReLU's result as the gate and a gradient as x, it is
// ReLU's backward step.
void Gate(const float* gate, const float* x, float* out, size_t count);
void Gate(const double* gate, const double* x, double* out, size_t count);

// Computes out = alpha * x, converting between any two floating-point types.
void Convert(double alpha, DType x_type, const void* x, DType out_type,
             void* out, size_t count);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_CPU_ELEMENTWISE_H_
