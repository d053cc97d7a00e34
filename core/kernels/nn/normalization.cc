#include "tandem/core/kernels/nn/normalization.h"

#include <cmath>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/nn/normalization.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
#include "tandem/core/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
// NOLINTNEXTLINE(readability-identifier-naming)
namespace tandem::kernels::HWY_NAMESPACE {
namespace {

// A row, with the statistics that standardize it.
class StandardizedRow {
 public:
  // The variance takes a pass of its own: mean(x * x) - mean(x)^2 would cancel
  // in a row whose mean is far from zero.
  HWY_INLINE StandardizedRow(const Normalization& norm, const float* x)
      : x_(x) {
    if (norm.subtracts_mean) {
      Floats sum = Splat(0);
      ForEachVector(norm.width, [&](VectorAt at) HWY_ATTR {
        sum = hn::Add(sum, at.Load(x));
      });
      mean_ = SumOf(sum) / norm.width;
    }
    Floats squares = Splat(0);
    ForEachVector(norm.width, [&](VectorAt at) HWY_ATTR {
      const Floats centered = Centered(at);
      squares = hn::MulAdd(centered, centered, squares);
    });
    scale_ = 1 / std::sqrt(SumOf(squares) / norm.width + norm.epsilon);
  }

  // Returns (x - mean) * scale(), with zeros in any lanes beyond the row.
  HWY_INLINE Floats At(VectorAt at) const {
    return hn::Mul(Centered(at), Splat(scale_));
  }

  // Returns the reciprocal of the standard deviation.
  float scale() const { return scale_; }

 private:
  HWY_INLINE Floats Centered(VectorAt at) const {
    return hn::Sub(at.Load(x_, mean_), Splat(mean_));
  }

  const float* x_;
  float mean_ = 0;
  float scale_;
};

void Normalize(const Normalization& norm, const float* x, float* y) {
  const StandardizedRow row(norm, x);
  ForEachVector(norm.width, [=](VectorAt at) HWY_ATTR {
    const Floats bias = norm.bias != nullptr ? at.Load(norm.bias) : Splat(0);
    at.Store(hn::MulAdd(row.At(at), at.Load(norm.weight), bias), y);
  });
}

// With s the standardized row and h = y_gradient * weight,
//
//   x_gradient = scale * (h - mean(h) - s * mean(h * s))
//
// where mean(h) is left out unless the row's mean was subtracted.
void NormalizeBackward(const Normalization& norm, const float* x,
                       const float* y_gradient, float* x_gradient,
                       float* weight_gradient, float* bias_gradient) {
  const StandardizedRow row(norm, x);
  const float* const weight = norm.weight;
  Floats h_sum = Splat(0);
  Floats hs_sum = Splat(0);
  ForEachVector(norm.width, [&](VectorAt at) HWY_ATTR {
    const Floats s = row.At(at);
    const Floats g = at.Load(y_gradient);
    const Floats h = hn::Mul(g, at.Load(weight));
    h_sum = hn::Add(h_sum, h);
    hs_sum = hn::MulAdd(h, s, hs_sum);
    at.Store(hn::MulAdd(g, s, at.Load(weight_gradient)), weight_gradient);
    at.Store(hn::Add(g, at.Load(bias_gradient)), bias_gradient);
  });
  const float h_mean = norm.subtracts_mean ? SumOf(h_sum) / norm.width : 0;
  const float hs_mean = SumOf(hs_sum) / norm.width;
  ForEachVector(norm.width, [=](VectorAt at) HWY_ATTR {
    const Floats centered_h =
        hn::MulSub(at.Load(y_gradient), at.Load(weight), Splat(h_mean));
    at.Store(hn::Mul(hn::NegMulAdd(row.At(at), Splat(hs_mean), centered_h),
                     Splat(row.scale())),
             x_gradient);
  });
}

}  // namespace
}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels {

HWY_EXPORT(Normalize);
void Normalize(const Normalization& norm, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(Normalize)(norm, x, y);
}

HWY_EXPORT(NormalizeBackward);
void NormalizeBackward(const Normalization& norm, const float* x,
                       const float* y_gradient, float* x_gradient,
                       float* weight_gradient, float* bias_gradient) {
  HWY_DYNAMIC_DISPATCH(NormalizeBackward)
  (norm, x, y_gradient, x_gradient, weight_gradient, bias_gradient);
}

}  // namespace tandem::kernels
#endif
