#include "tandem/core/kernels/nn/softmax.h"

#include <algorithm>
#include <cmath>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/nn/softmax.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
#include "tandem/core/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
// NOLINTNEXTLINE(readability-identifier-naming)
namespace tandem::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE float Largest(const float* x, size_t count) {
  Floats largest = Splat(-INFINITY);
  ForEachVector(count, [&](VectorAt at) HWY_ATTR {
    largest = hn::Max(largest, at.Load(x, -INFINITY));
  });
  return hn::GetLane(hn::MaxOfLanes(FloatTag(), largest));
}

// Returns the sum of the vectors `term(VectorAt)` over `count` elements. A long
// sum in float32 would lose its small terms, so blocks are added in double.
template <typename F>
HWY_INLINE double SumInBlocks(size_t count, F term) {
  const size_t block = 64 * hn::Lanes(FloatTag());
  double total = 0;
  for (size_t first = 0; first < count; first += block) {
    Floats sum = Splat(0);
    ForEachVector(std::min(block, count - first), [&](VectorAt at) HWY_ATTR {
      sum = hn::Add(sum, term(VectorAt{first + at.first, at.count}));
    });
    total += SumOf(sum);
  }
  return total;
}

SoftmaxNormalizer FindSoftmaxNormalizer(const float* x, size_t count) {
  const float largest = Largest(x, count);
  // The largest elements add 1 each. They are counted apart, so that the
  // logarithm of a sum that is little more than 1 keeps its digits.
  size_t ones = 0;
  const double rest = SumInBlocks(count, [&](VectorAt at) HWY_ATTR {
    const Floats shifted = hn::Sub(at.Load(x, -INFINITY), Splat(largest));
    const auto is_largest = hn::Eq(shifted, Splat(0));
    ones += hn::CountTrue(FloatTag(), is_largest);
    return hn::IfThenZeroElse(is_largest, Exponential(shifted));
  });
  return {largest, ones + rest};
}

void ApplySoftmax(const float* x, SoftmaxNormalizer normalizer, double scale,
                  float* out, size_t count) {
  const auto factor = static_cast<float>(scale / normalizer.sum);
  ForEachVector(count, [=](VectorAt at) HWY_ATTR {
    const Floats shifted =
        hn::Sub(at.Load(x, -INFINITY), Splat(normalizer.largest));
    at.Store(hn::Mul(Exponential(shifted), Splat(factor)), out);
  });
}

SoftmaxNormalizer SoftmaxInPlace(float* x, float scale, size_t count) {
  const float largest = Largest(x, count);
  const float sum = SumInBlocks(count, [=](VectorAt at) HWY_ATTR {
    const Floats power = Exponential(
        hn::Sub(at.Load(x, -INFINITY), Splat(largest)), /*lowest=*/-60);
    at.Store(power, x);
    return power;
  });
  ForEachVector(count, [x, factor = scale / sum](VectorAt at) HWY_ATTR {
    at.Store(hn::Mul(at.Load(x), Splat(factor)), x);
  });
  return {largest, sum};
}

void SoftmaxBackward(const float* y, const float* gradient, float* out,
                     size_t count) {
  const float dot = SumInBlocks(count, [=](VectorAt at) HWY_ATTR {
    return hn::Mul(at.Load(gradient), at.Load(y));
  });
  ForEachVector(count, [=](VectorAt at) HWY_ATTR {
    at.Store(hn::Mul(at.Load(y), hn::Sub(at.Load(gradient), Splat(dot))), out);
  });
}

}  // namespace
}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels {

HWY_EXPORT(FindSoftmaxNormalizer);
SoftmaxNormalizer FindSoftmaxNormalizer(const float* x, size_t count) {
  return HWY_DYNAMIC_DISPATCH(FindSoftmaxNormalizer)(x, count);
}

HWY_EXPORT(ApplySoftmax);
void ApplySoftmax(const float* x, SoftmaxNormalizer normalizer, double scale,
                  float* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(ApplySoftmax)(x, normalizer, scale, out, count);
}

HWY_EXPORT(SoftmaxInPlace);
SoftmaxNormalizer SoftmaxInPlace(float* x, float scale, size_t count) {
  return HWY_DYNAMIC_DISPATCH(SoftmaxInPlace)(x, scale, count);
}

HWY_EXPORT(SoftmaxBackward);
void SoftmaxBackward(const float* y, const float* gradient, float* out,
                     size_t count) {
  HWY_DYNAMIC_DISPATCH(SoftmaxBackward)(y, gradient, out, count);
}

}  // namespace tandem::kernels
#endif
