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

// Computes out = x / divisor.
void Divide(const float* x, float divisor, float* out, size_t count);
void Divide(const double* x, double divisor, double* out, size_t count);

// Computes out = (gate <= 0 ? 0 : x). With x as its own gate this is ReLU,
// which keeps NaN. With ReLU's result as the gate and a gradient as x, it is
// ReLU's backward step.
void Gate(const float* gate, const float* x, float* out, size_t count);
void Gate(const double* gate, const double* x, double* out, size_t count);

// Returns the sum of the squares of the elements. It adds them in double, and
// in the same order on every instruction set.
double SumOfSquares(const float* x, size_t count);
double SumOfSquares(const double* x, size_t count);

// The numbers in one step of Adam. Where `decay`, a beta, `value_scale` or
// `rate` is zero, its term is left out, even if that is infinite or NaN.
struct AdamCoefficients {
  double decay;
  double beta1;
  double beta2;
  double value_scale;
  double rate;
  double root_scale;
  double epsilon;
};

// Computes, in double, whose range holds the square of any float:
//
//   g      = grad + decay * value
//   mean   = beta1 * mean + (1 - beta1) * g
//   square = beta2 * square + (1 - beta2) * g * g
//   value  = value_scale * value
//            - rate * mean / (root_scale * sqrt(square) + epsilon)
void AdamStep(const AdamCoefficients& coefficients, const float* grad,
              float* mean, float* square, float* value, size_t count);
void AdamStep(const AdamCoefficients& coefficients, const double* grad,
              double* mean, double* square, double* value, size_t count);

// Computes the same in float, as PyTorch does, which takes a third less time.
// It ignores `decay`, and keeps the terms whose coefficient is zero.
void AdamStepInFloat(const AdamCoefficients& coefficients, const float* grad,
                     float* mean, float* square, float* value, size_t count);

// Computes out = alpha * x, converting between any two floating-point types.
void Convert(double alpha, DType x_type, const void* x, DType out_type,
             void* out, size_t count);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_CPU_ELEMENTWISE_H_
