// Each activation is x times a weight that rises from 0 to 1, and is written as
// a struct with these members:
//
//   Evaluate(x)  returns the weight and the activation's slope, for a vector
//                whose lanes are from kLowest to kHighest, or NaN.
//   Tail(x)      returns them in double for one x below kLowest, where float32
//                would underflow before the result does.

#include "tandem/core/kernels/nn/activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/nn/activations.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
#include "tandem/core/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
// NOLINTNEXTLINE(readability-identifier-naming)
namespace tandem::kernels::HWY_NAMESPACE {
namespace {

// Above this, every weight and slope is 1 in float32.
constexpr float kHighest = 30;

// The density of the standard normal distribution at zero.
constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

struct WeightAndSlope {
  double weight;
  double slope;
};

// Sets `weight` to the sigmoid of `z`, and `slope` to the derivative of
// x * sigmoid(z). `x_dz` is x times the derivative of z.
HWY_INLINE void SigmoidWeight(Floats z, Floats x_dz, Floats& weight,
                              Floats& slope) {
  const Floats odds = Exponential(hn::Neg(hn::Abs(z)));
  const Floats larger = hn::Div(Splat(1), hn::Add(Splat(1), odds));
  const Floats smaller = hn::Mul(odds, larger);
  weight = hn::IfThenElse(hn::Lt(z, Splat(0)), smaller, larger);
  slope = hn::MulAdd(x_dz, hn::Mul(smaller, larger), weight);
}

struct GeluFunction {
  static constexpr float kLowest = -12;

  // The normal distribution's tail beyond a = |x| is
  //
  //   exp(-a^2 / 2) * P((a - 4) / (a + 4)) / (a + 4)
  //
  // where P is the polynomial below: a least-squares fit for a up to 12, with a
  // relative error under 2.1e-8.
  static HWY_INLINE void Evaluate(Floats x, Floats& weight, Floats& slope) {
    constexpr std::array kCoefficients = {
        0.000209785299F, 0.00158477516F, -0.00352314953F,
        -0.00753396377F, 0.0604045466F,  -0.186522216F,
        0.387136906F,    -0.607896626F,  0.755285144F};
    const Floats a = hn::Abs(x);
    const Floats reciprocal = hn::Div(Splat(1), hn::Add(a, Splat(4)));
    const Floats u = hn::Mul(hn::Sub(a, Splat(4)), reciprocal);
    Floats polynomial = Splat(-0.00011874194F);
#pragma GCC unroll 9
    for (const float coefficient : kCoefficients) {
      polynomial = hn::MulAdd(polynomial, u, Splat(coefficient));
    }
    const Floats ratio = hn::Mul(polynomial, reciprocal);
    const Floats bell =
        Exponential(hn::Mul(hn::Mul(a, Splat(-0.5F)), a), /*lowest=*/-75);
    // These are the values at -a. Those at a are 1 minus them.
    const Floats tail = hn::Mul(bell, ratio);
    const Floats tail_slope =
        hn::Mul(bell, hn::NegMulAdd(a, Splat(kNormalPeak), ratio));
    const auto is_negative = hn::Lt(x, Splat(0));
    weight = hn::IfThenElse(is_negative, tail, hn::Sub(Splat(1), tail));
    slope =
        hn::IfThenElse(is_negative, tail_slope, hn::Sub(Splat(1), tail_slope));
  }

  static WeightAndSlope Tail(double x) {
    const double weight = std::erfc(-x / std::numbers::sqrt2) / 2;
    return {weight, weight + x * std::exp(x * x / -2) * kNormalPeak};
  }
};

// (1 + tanh(u)) / 2 is the sigmoid of z = 2u, and z is a cubic in x.
struct GeluTanhFunction {
  static constexpr float kLowest = -9.5;
  static constexpr double kLinear = 4 * kNormalPeak;
  static constexpr double kCubic = 0.044715 * kLinear;

  static HWY_INLINE void Evaluate(Floats x, Floats& weight, Floats& slope) {
    const Floats square = hn::Mul(x, x);
    SigmoidWeight(
        hn::Mul(x, hn::MulAdd(square, Splat(kCubic), Splat(kLinear))),
        hn::Mul(x, hn::MulAdd(square, Splat(3 * kCubic), Splat(kLinear))),
        weight, slope);
  }

  static WeightAndSlope Tail(double x) {
    const double weight = std::exp(x * (kLinear + kCubic * x * x));
    return {weight, weight * (1 + x * (kLinear + 3 * kCubic * x * x))};
  }
};

struct SiluFunction {
  static constexpr float kLowest = -80;

  static HWY_INLINE void Evaluate(Floats x, Floats& weight, Floats& slope) {
    SigmoidWeight(x, x, weight, slope);
  }

  static WeightAndSlope Tail(double x) {
    return {std::exp(x), std::exp(x) * (1 + x)};
  }
};

// Sets out = x * weight, or with kIsBackward, out = gradient * slope.
template <typename Function, bool kIsBackward>
HWY_INLINE void Apply(const float* x, const float* gradient, float* out,
                      size_t count) {
  ForEachVector(count, [=](VectorAt at) HWY_ATTR {
    const Floats in = at.Load(x);
    Floats weight;
    Floats slope;
    Function::Evaluate(
        hn::IfThenElse(hn::Gt(in, Splat(kHighest)), Splat(kHighest), in),
        weight, slope);
    at.Store(
        kIsBackward ? hn::Mul(at.Load(gradient), slope) : hn::Mul(in, weight),
        out);
    if (hn::AllFalse(FloatTag(), hn::Lt(in, Splat(Function::kLowest)))) return;
    for (size_t i = at.first; i < at.first + at.count; ++i) {
      if (!(x[i] < Function::kLowest)) continue;
      // A finite stand-in for -infinity gives the limit, and not NaN.
      const double finite = std::max<double>(x[i], -1e50);
      const WeightAndSlope tail = Function::Tail(finite);
      out[i] = kIsBackward ? gradient[i] * tail.slope : finite * tail.weight;
    }
  });
}

template <bool kIsBackward>
HWY_INLINE void ApplyAny(Activation activation, const float* x,
                         const float* gradient, float* out, size_t count) {
  switch (activation) {
    case Activation::kGelu:
      return Apply<GeluFunction, kIsBackward>(x, gradient, out, count);
    case Activation::kGeluTanh:
      return Apply<GeluTanhFunction, kIsBackward>(x, gradient, out, count);
    case Activation::kSilu:
      return Apply<SiluFunction, kIsBackward>(x, gradient, out, count);
  }
}

void Activate(Activation activation, const float* x, float* out, size_t count) {
  ApplyAny<false>(activation, x, x, out, count);
}

void ActivateBackward(Activation activation, const float* x,
                      const float* gradient, float* out, size_t count) {
  ApplyAny<true>(activation, x, gradient, out, count);
}

}  // namespace
}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels {

HWY_EXPORT(Activate);
void Activate(Activation activation, const float* x, float* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(Activate)(activation, x, out, count);
}

HWY_EXPORT(ActivateBackward);
void ActivateBackward(Activation activation, const float* x,
                      const float* gradient, float* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(ActivateBackward)(activation, x, gradient, out, count);
}

}  // namespace tandem::kernels
#endif
