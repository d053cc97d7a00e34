// The elementwise functions of autograd/ops.h: Exp, Log, Sqrt, Pow and the
// activations. In their derivatives, `g` is the result's gradient, `in` is the
// saved operand and `y` is the saved result.

#include <cmath>
#include <numbers>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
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

constexpr auto kSigmoid = [](auto x) { return 1 / (1 + std::exp(-x)); };
constexpr auto kNormalCdf = []<typename T>(T x) {
  return std::erfc(-x / std::numbers::sqrt2_v<T>) / 2;
};

// Returns the density of the standard normal distribution at each element.
Variable NormalDensity(const Variable& x) {
  return Exp(x * x * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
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
      [](const Variable& g, const Variable& y) { return g / (2 * y); });
}

Variable Pow(const Variable& x, double exponent) {
  return Unary(
      "Pow", x,
      [exponent]<typename T>(T v) { return std::pow(v, T(exponent)); }, &x,
      [exponent](const Variable& g, const Variable& in) {
        // The general formula would give 0 * infinity where x is zero.
        if (exponent == 0) return g * 0.0;
        return g * (exponent * Pow(in, exponent - 1));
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
      [](const Variable& g, const Variable& y) { return g * y * (1 - y); });
}

Variable Tanh(const Variable& x) {
  return Unary(
      "Tanh", x, [](auto v) { return std::tanh(v); }, kResult,
      [](const Variable& g, const Variable& y) { return g * (1 - y * y); });
}

Variable Gelu(const Variable& x) {
  return Unary(
      "Gelu", x, [](auto v) { return v * kNormalCdf(v); }, &x,
      [](const Variable& g, const Variable& in) {
        return g * (NormalCdf(in) + in * NormalDensity(in));
      });
}

Variable Silu(const Variable& x) {
  return Unary(
      "Silu", x, [](auto v) { return v * kSigmoid(v); }, &x,
      [](const Variable& g, const Variable& in) {
        const Variable sigmoid = Sigmoid(in);
        return g * sigmoid * (1 + in * (1 - sigmoid));
      });
}

}  // namespace tandem::autograd
