// The elementwise functions of autograd/ops.h: Exp, Log, Sqrt, Pow and the
// activations. In their derivatives, `g` is the result's gradient, `in` is the
// saved operand and `y` is the saved result.

#include <cmath>
#include <numbers>
#include <type_traits>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/autograd/ops/fused_activation.h"
#include "tandem/core/kernels/cpu/elementwise.h"

namespace tandem::autograd {
namespace {

// Returns `function` of each element of `x`, as an operation called `name`.
// `save` is `&x` or kResult, and `derivative(gradient, saved)` receives that
// value.
template <typename F, typename Derivative, typename Save>
Variable Unary(const char* name, const Variable& x, F function, Save save,
               Derivative derivative) {
  return Operation(name, {&x})
      .Run(
          [&](const OpContext& op_context) {
            return Map(op_context, function, x.value());
          },
          [derivative](int /*operand*/, const Variable& gradient,
                       const Variable& saved) {
            return derivative(gradient, saved);
          },
          save);
}

// Asks an operation to save its result.
constexpr Operation::Result kResult;

// Below this, 1 + exp(x) is 1 even in float64, so the sigmoid equals exp(x).
// Its usual formula would overflow in exp(-x) while the result still fits.
constexpr int kSigmoidTail = -40;

constexpr auto kSigmoid = [](auto x) {
  return x < kSigmoidTail ? std::exp(x) : 1 / (1 + std::exp(-x));
};
constexpr auto kNormalCdf = []<typename T>(T x) {
  return std::erfc(-x / std::numbers::sqrt2_v<T>) / 2;
};

// The density of the standard normal distribution at zero.
constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

// Returns x * weight, for a weight that tends to zero faster than `x` grows. If
// the weight has reached zero then so has the product, even for an infinite x.
template <typename T>
T TimesVanishing(T x, T weight) {
  return weight == 0 ? std::copysign(T{0}, x) : x * weight;
}

// Returns the derivative of Gelu at `x`.
template <typename T>
T GeluSlope(T x) {
  const T density = std::exp(x * x / -2) * static_cast<T>(kNormalPeak);
  return kNormalCdf(x) + TimesVanishing(x, density);
}

// Returns the derivative of Silu at `x`, even if that is too small for T.
template <typename T>
double SiluSlope(T x) {
  if (x < kSigmoidTail) return TimesVanishing(1.0 + x, std::exp(double{x}));
  const T odds = std::exp(-x);
  const T sigmoid = 1 / (1 + odds);
  return sigmoid + TimesVanishing(x, odds * sigmoid * sigmoid);
}

// Returns x^exponent, even if that is beyond the range of T. The common
// exponents avoid std::pow, as in PyTorch: that is faster, and decides the
// square roots of -0 and -infinity.
template <typename T>
double Power(T base, double exponent) {
  const double x = base;
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == -1) return 1 / x;
  if (exponent == 0.5) return std::sqrt(x);
  if (exponent == -0.5) return 1 / std::sqrt(x);
  // A power in float32 is much faster. It will not do if it is out of
  // range, or if rounding may have made the exponent zero, whole or even.
  const auto rounded = static_cast<T>(exponent);
  if (std::is_same_v<T, float> &&
      (rounded == exponent || (x > 0 && rounded != 0))) {
    const T power = std::pow(base, rounded);
    if (std::isnormal(power)) return power;
  }
  return std::pow(x, exponent);
}

// Returns the density of the standard normal distribution at each element.
Variable NormalDensity(const Variable& x) {
  return Exp(x * x * -0.5) * kNormalPeak;
}

// Returns the cumulative standard normal distribution at each element.
Variable NormalCdf(const Variable& x) {
  return Unary("NormalCdf", x, kNormalCdf, &x,
               [](const Variable& g, const Variable& in) {
                 return g * NormalDensity(in);
               });
}

// Returns `x` where `gate` is positive or NaN, and zero elsewhere.
absl::StatusOr<Tensor> GateTensor(const OpContext& op_context,
                                  const Tensor& gate, const Tensor& x) {
  return MapWithVectors(
      op_context,
      [](auto gate_value, auto value) { return gate_value <= 0 ? 0 : value; },
      [](auto... arguments) { kernels::Gate(arguments...); }, gate, x);
}

// The differentiable form of GateTensor, and the derivative of Relu. The result
// is a step function of `gate`, so only `x` gets a gradient.
Variable Gate(const Variable& gate, const Variable& x) {
  const Variable constant_gate = gate.requires_grad() ? gate.Detach() : gate;
  return Operation("Gate", {&x, &constant_gate})
      .Run(
          [&](const OpContext& op_context) {
            return GateTensor(op_context, constant_gate.value(), x.value());
          },
          [](int /*operand*/, const Variable& gradient, const Variable& saved) {
            return Gate(saved, gradient);
          },
          &constant_gate);
}

// ScalarGelu and ScalarSilu are the composed forms of Gelu and Silu. They call
// the C library for each element.
Variable ScalarGelu(const Variable& x) {
  return Unary(
      "Gelu", x, [](auto v) { return TimesVanishing(v, kNormalCdf(v)); }, &x,
      [](const Variable& g, const Variable& in) {
        return FusedMap(
            "Gelu",
            [](double gradient, auto v) {
              // Below -12, the slope would underflow in float32.
              return gradient * (v < -12 ? GeluSlope<double>(v) : GeluSlope(v));
            },
            [&] { return g * (NormalCdf(in) + in * NormalDensity(in)); }, g,
            in);
      });
}

Variable ScalarSilu(const Variable& x) {
  const auto silu = []<typename T>(T v) -> T {
    // In the tail, a float32 sigmoid would underflow before the product does.
    if (v < kSigmoidTail) return TimesVanishing<double>(v, kSigmoid(double{v}));
    return v / (1 + std::exp(-v));
  };
  return Unary("Silu", x, silu, &x, [](const Variable& g, const Variable& in) {
    return FusedMap(
        "Silu", [](double gradient, auto v) { return gradient * SiluSlope(v); },
        [&] {
          const Variable sigmoid = Sigmoid(in);
          return g * sigmoid * (1 + in * (1 - sigmoid));
        },
        g, in);
  });
}

}  // namespace

Variable Exp(const Variable& x) {
  return Unary(
      "Exp", x, [](auto v) { return std::exp(v); }, kResult,
      [](const Variable& g, const Variable& y) { return g * y; });
}

Variable Log(const Variable& x) {
  return Unary(
      "Log", x, [](auto v) { return std::log(v); }, &x,
      [](const Variable& g, const Variable& in) { return g / in; });
}

Variable Sqrt(const Variable& x) {
  return Unary(
      "Sqrt", x, [](auto v) { return std::sqrt(v); }, kResult,
      [](const Variable& g, const Variable& y) {
        return FusedMap(
            "Sqrt", [](auto gradient, auto v) { return gradient / (2 * v); },
            [&] { return g / (2 * y); }, g, y);
      });
}

Variable Pow(const Variable& x, double exponent) {
  return Unary(
      "Pow", x, [exponent](auto v) { return Power(v, exponent); }, &x,
      [exponent](const Variable& g, const Variable& in) {
        // For an exponent of zero, the general formula could give 0 * infinity.
        return FusedMap(
            "Pow",
            [exponent](double gradient, auto v) {
              if (exponent == 0) return 0.0;
              return gradient * (exponent * Power(v, exponent - 1));
            },
            [&] {
              if (exponent == 0) return g * 0.0;
              return g * (exponent * Pow(in, exponent - 1));
            },
            g, in);
      });
}

Variable Relu(const Variable& x) {
  return Operation("Relu", {&x})
      .Run(
          [&](const OpContext& op_context) {
            return GateTensor(op_context, x.value(), x.value());
          },
          [](int /*operand*/, const Variable& gradient, const Variable& y) {
            return Gate(y, gradient);
          },
          kResult);
}

Variable Sigmoid(const Variable& x) {
  return Unary(
      "Sigmoid", x, kSigmoid, kResult,
      [](const Variable& g, const Variable& y) {
        return FusedMap(
            "Sigmoid",
            [](auto gradient, auto v) { return gradient * v * (1 - v); },
            [&] { return g * y * (1 - y); }, g, y);
      });
}

Variable Tanh(const Variable& x) {
  return Unary(
      "Tanh", x, [](auto v) { return std::tanh(v); }, kResult,
      [](const Variable& g, const Variable& y) {
        return FusedMap(
            "Tanh",
            [](auto gradient, auto v) { return gradient * (1 - v * v); },
            [&] { return g * (1 - y * y); }, g, y);
      });
}

Variable Gelu(const Variable& x) {
  return FusedActivation("Gelu", kernels::Activation::kGelu, ScalarGelu, x);
}

Variable Silu(const Variable& x) {
  return FusedActivation("Silu", kernels::Activation::kSilu, ScalarSilu, x);
}

}  // namespace tandem::autograd
