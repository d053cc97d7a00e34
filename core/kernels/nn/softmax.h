// The softmax of one contiguous row, which must not be empty. As in PyTorch, a
// row that holds NaN or +infinity, or only -infinity, gives NaN throughout.

#ifndef TANDEM_CORE_KERNELS_NN_SOFTMAX_H_
#define TANDEM_CORE_KERNELS_NN_SOFTMAX_H_

#include <cmath>
#include <cstddef>

namespace tandem::kernels {

// The two numbers by which softmax(x)[i] = exp(x[i] - largest) / sum.
struct SoftmaxNormalizer {
  // Returns the logarithm of the softmax at an element of the row.
  double LogProbability(float x) const {
    return double{x} - largest - std::log(sum);
  }

  float largest;
  double sum;
};

SoftmaxNormalizer FindSoftmaxNormalizer(const float* x, size_t count);

// Sets out = scale * softmax(x), given the normalizer of `x`.
void ApplySoftmax(const float* x, SoftmaxNormalizer normalizer, double scale,
                  float* out, size_t count);

// Replaces `x` with scale * softmax(x) and returns its normalizer, with half
// the exponentials of the two functions above. Probabilities under e^-60 times
// the largest become 0, because a subnormal would slow the matrix product that
// takes the row.
SoftmaxNormalizer SoftmaxInPlace(float* x, float scale, size_t count);

// Sets out = y * (gradient - dot(gradient, y)): the gradient of a softmax's
// operand, given its result `y`. `out` may be `gradient`.
void SoftmaxBackward(const float* y, const float* gradient, float* out,
                     size_t count);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_NN_SOFTMAX_H_
