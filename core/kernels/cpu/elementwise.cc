#include "tandem/core/kernels/cpu/elementwise.h"

#include <array>
#include <cmath>
#include <numeric>
#include <type_traits>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/cpu/elementwise.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
// NOLINTNEXTLINE(readability-identifier-naming)
namespace tandem::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Sets out[i] to `function` of a[i] and b[i]: in whole vectors first, and then
// the remainder one lane at a time. `function` takes a Highway tag and two
// vectors.
template <typename T, typename F>
HWY_INLINE void Map(const T* a, const T* b, T* out, size_t count, F function) {
  const hn::ScalableTag<T> full_vector;
  const hn::CappedTag<T, 1> one_lane;
  size_t i = 0;
  for (; i + hn::Lanes(full_vector) <= count; i += hn::Lanes(full_vector)) {
    hn::StoreU(function(full_vector, hn::LoadU(full_vector, a + i),
                        hn::LoadU(full_vector, b + i)),
               full_vector, out + i);
  }
  for (; i < count; ++i) {
    hn::StoreU(function(one_lane, hn::LoadU(one_lane, a + i),
                        hn::LoadU(one_lane, b + i)),
               one_lane, out + i);
  }
}

// LinearLanes and the four structs after it are the functions that Map applies
// for the kernels of the same names.
template <typename T>
struct LinearLanes {
  template <typename D, typename V>
  HWY_INLINE V operator()(D d, V x, V y) const {
    return hn::Add(hn::Mul(hn::Set(d, alpha), x), hn::Mul(hn::Set(d, beta), y));
  }

  T alpha;
  T beta;
};

template <typename T>
struct AffineLanes {
  template <typename D, typename V>
  HWY_INLINE V operator()(D d, V x, V /*x_again*/) const {
    return hn::Add(hn::Mul(hn::Set(d, alpha), x), hn::Set(d, constant));
  }

  T alpha;
  T constant;
};

struct MultiplyLanes {
  template <typename D, typename V>
  HWY_INLINE V operator()(D /*d*/, V x, V y) const {
    return hn::Mul(x, y);
  }
};

template <typename T>
struct DivideLanes {
  template <typename D, typename V>
  HWY_INLINE V operator()(D d, V x, V /*x_again*/) const {
    return hn::Div(x, hn::Set(d, divisor));
  }

  T divisor;
};

struct GateLanes {
  template <typename D, typename V>
  HWY_INLINE V operator()(D d, V gate, V x) const {
    return hn::IfThenZeroElse(hn::Le(gate, hn::Zero(d)), x);
  }
};

// Implements SumOfSquares. The compiler vectorises the inner loop.
template <typename T>
HWY_INLINE double SquaresLoop(const T* x, size_t count) {
  std::array<double, 16> sums = {};
  size_t i = 0;
  for (; i + sums.size() <= count; i += sums.size()) {
    for (size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += double{x[i + lane]} * x[i + lane];
    }
  }
  for (; i < count; ++i) sums[0] += double{x[i]} * x[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Returns coefficient * value, or zero if the coefficient is zero.
HWY_INLINE double Weighted(double coefficient, double value) {
  return coefficient == 0 ? 0 : coefficient * value;
}

// Implements AdamStep. The compiler vectorises this loop for each instruction
// set.
template <typename T>
HWY_INLINE void AdamLoop(const AdamCoefficients& coefficients, const T* grad,
                         T* mean, T* square, T* value, size_t count) {
  // A copy, which the stores below cannot alias.
  const AdamCoefficients c = coefficients;
  for (size_t i = 0; i < count; ++i) {
    const double w = value[i];
    const double g = grad[i] + Weighted(c.decay, w);
    // These forms avoid g - mean and g * g, which could overflow in float64.
    const double m = Weighted(c.beta1, mean[i]) + (1 - c.beta1) * g;
    const double v = Weighted(c.beta2, square[i]) + (1 - c.beta2) * g * g;
    const double direction = m / (c.root_scale * std::sqrt(v) + c.epsilon);
    mean[i] = m;
    square[i] = v;
    value[i] = Weighted(c.value_scale, w) - Weighted(c.rate, direction);
  }
}

// The compiler vectorises this loop for each instruction set. Each operation is
// rounded as IEEE 754 says, so replicas on different machines stay identical.
void AdamStepInFloat(const AdamCoefficients& c, const float* grad, float* mean,
                     float* square, float* value, size_t count) {
  const float beta1 = c.beta1;
  const float beta2 = c.beta2;
  const float gain1 = 1 - c.beta1;
  const float gain2 = 1 - c.beta2;
  const float value_scale = c.value_scale;
  const float rate = c.rate;
  const float root_scale = c.root_scale;
  const float epsilon = c.epsilon;
  for (size_t i = 0; i < count; ++i) {
    const float g = grad[i];
    const float m = beta1 * mean[i] + gain1 * g;
    const float v = beta2 * square[i] + gain2 * g * g;
    mean[i] = m;
    square[i] = v;
    value[i] = value_scale * value[i] -
               rate * m / (root_scale * std::sqrt(v) + epsilon);
  }
}

// Highway cannot dispatch to templates, so this defines plain functions for
// each element type: LinearF32, LinearF64 and so on.
// NOLINTBEGIN(bugprone-macro-parentheses)
#undef TANDEM_DEFINE_KERNELS
#define TANDEM_DEFINE_KERNELS(T, Suffix)                                       \
  void Linear##Suffix(T alpha, const T* x, T beta, const T* y, T* out,         \
                      size_t count) {                                          \
    Map(x, y, out, count, LinearLanes<T>{alpha, beta});                        \
  }                                                                            \
  void Affine##Suffix(T alpha, const T* x, T constant, T* out, size_t count) { \
    Map(x, x, out, count, AffineLanes<T>{alpha, constant});                    \
  }                                                                            \
  void Multiply##Suffix(const T* x, const T* y, T* out, size_t count) {        \
    Map(x, y, out, count, MultiplyLanes());                                    \
  }                                                                            \
  void Divide##Suffix(const T* x, T divisor, T* out, size_t count) {           \
    Map(x, x, out, count, DivideLanes<T>{divisor});                            \
  }                                                                            \
  double SumOfSquares##Suffix(const T* x, size_t count) {                      \
    return SquaresLoop(x, count);                                              \
  }                                                                            \
  void AdamStep##Suffix(const AdamCoefficients& coefficients, const T* grad,   \
                        T* mean, T* square, T* value, size_t count) {          \
    AdamLoop(coefficients, grad, mean, square, value, count);                  \
  }                                                                            \
  void Gate##Suffix(const T* gate, const T* x, T* out, size_t count) {         \
    Map(gate, x, out, count, GateLanes());                                     \
  }
// NOLINTEND(bugprone-macro-parentheses)
TANDEM_DEFINE_KERNELS(float, F32)
TANDEM_DEFINE_KERNELS(double, F64)

// Implements Convert for one pair of types. The compiler vectorises this loop
// for each instruction set.
template <typename From, typename To>
void ConvertArray(double alpha, const void* x, void* out, size_t count) {
  using T = std::conditional_t<std::is_same_v<To, double>, double, float>;
  for (size_t i = 0; i < count; ++i) {
    static_cast<To*>(out)[i] = ValueOf<To>(
        static_cast<T>(alpha) * ValueOf<T>(static_cast<const From*>(x)[i]));
  }
}

// Calls the ConvertArray for `out_type`. The table is in the order of DType.
template <typename From>
void ConvertFrom(double alpha, const void* x, DType out_type, void* out,
                 size_t count) {
  constexpr std::array kByType = {
      ConvertArray<From, float>, ConvertArray<From, double>,
      ConvertArray<From, Float16>, ConvertArray<From, BFloat16>};
  kByType[static_cast<size_t>(out_type)](alpha, x, out, count);
}

// Calls the ConvertFrom for `x_type`. The table is in the order of DType.
void ConvertAny(double alpha, DType x_type, const void* x, DType out_type,
                void* out, size_t count) {
  constexpr std::array kByType = {ConvertFrom<float>, ConvertFrom<double>,
                                  ConvertFrom<Float16>, ConvertFrom<BFloat16>};
  kByType[static_cast<size_t>(x_type)](alpha, x, out_type, out, count);
}

}  // namespace
}  // namespace tandem::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels {

// Defines the functions of the header for one element type. Each calls the
// version for the best instruction set that this machine has.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TANDEM_EXPORT_KERNELS(T, Suffix)                                       \
  HWY_EXPORT(Linear##Suffix);                                                  \
  HWY_EXPORT(Affine##Suffix);                                                  \
  HWY_EXPORT(Multiply##Suffix);                                                \
  HWY_EXPORT(Divide##Suffix);                                                  \
  HWY_EXPORT(SumOfSquares##Suffix);                                            \
  HWY_EXPORT(AdamStep##Suffix);                                                \
  HWY_EXPORT(Gate##Suffix);                                                    \
  void Linear(T alpha, const T* x, T beta, const T* y, T* out, size_t count) { \
    HWY_DYNAMIC_DISPATCH(Linear##Suffix)(alpha, x, beta, y, out, count);       \
  }                                                                            \
  void Affine(T alpha, const T* x, T constant, T* out, size_t count) {         \
    HWY_DYNAMIC_DISPATCH(Affine##Suffix)(alpha, x, constant, out, count);      \
  }                                                                            \
  void Multiply(const T* x, const T* y, T* out, size_t count) {                \
    HWY_DYNAMIC_DISPATCH(Multiply##Suffix)(x, y, out, count);                  \
  }                                                                            \
  void Divide(const T* x, T divisor, T* out, size_t count) {                   \
    HWY_DYNAMIC_DISPATCH(Divide##Suffix)(x, divisor, out, count);              \
  }                                                                            \
  double SumOfSquares(const T* x, size_t count) {                              \
    return HWY_DYNAMIC_DISPATCH(SumOfSquares##Suffix)(x, count);               \
  }                                                                            \
  void AdamStep(const AdamCoefficients& coefficients, const T* grad, T* mean,  \
                T* square, T* value, size_t count) {                           \
    HWY_DYNAMIC_DISPATCH(AdamStep##Suffix)(coefficients, grad, mean, square,   \
                                           value, count);                      \
  }                                                                            \
  void Gate(const T* gate, const T* x, T* out, size_t count) {                 \
    HWY_DYNAMIC_DISPATCH(Gate##Suffix)(gate, x, out, count);                   \
  }
// NOLINTEND(bugprone-macro-parentheses)
TANDEM_EXPORT_KERNELS(float, F32)
TANDEM_EXPORT_KERNELS(double, F64)

HWY_EXPORT(AdamStepInFloat);
void AdamStepInFloat(const AdamCoefficients& coefficients, const float* grad,
                     float* mean, float* square, float* value, size_t count) {
  HWY_DYNAMIC_DISPATCH(AdamStepInFloat)(coefficients, grad, mean, square, value,
                                        count);
}

HWY_EXPORT(ConvertAny);
void Convert(double alpha, DType x_type, const void* x, DType out_type,
             void* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(ConvertAny)(alpha, x_type, x, out_type, out, count);
}

}  // namespace tandem::kernels
#endif
