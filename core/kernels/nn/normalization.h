// Layer and RMS normalization of one contiguous row.

#ifndef TANDEM_CORE_KERNELS_NN_NORMALIZATION_H_
#define TANDEM_CORE_KERNELS_NN_NORMALIZATION_H_

#include <cstddef>

namespace tandem::kernels {

// Describes y = c / sqrt(mean(c * c) + epsilon) * weight + bias, where c is a
// row of `width` elements, less its mean if `subtracts_mean` is set.
struct Normalization {
  size_t width;
  bool subtracts_mean;
  float epsilon;
  const float* weight;
  const float* bias;  // May be null.
};

void Normalize(const Normalization& norm, const float* x, float* y);

// Given the gradient of y, sets that of `x`, and adds to those of the weight
// and the bias. It computes the row's statistics again, which costs less than
// keeping them, since it reads the row anyway.
void NormalizeBackward(const Normalization& norm, const float* x,
                       const float* y_gradient, float* x_gradient,
                       float* weight_gradient, float* bias_gradient);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_NN_NORMALIZATION_H_
