// Functions of one element.

#include <cmath>
#include <numbers>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/core/kernels/cpu/elementwise.h"

namespace tandem::autograd {
namespace {

// `derivative(gradient, saved)` is given `save`, which is `&x` or the result.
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

constexpr Operation::Result kResult;

constexpr auto kSigmoid = [](auto x) { return 1 / (1 + std::exp(-x)); };
constexpr auto kNormalCdf = []<typename T>(T x) {
  return std::erfc(-x / std::numbers::sqrt2_v<T>) / 2;
};

Variable NormalDensity(const Variable& x) {
  return Exp(x * x * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
}

Variable NormalCdf(const Variable& x) {
  return Unary("NormalCdf", x, kNormalCdf, &x,
               [](const Variable& g, const Variable& in) {
                 return g * NormalDensity(in);
               });
}

absl::StatusOr<Tensor> Gated(const OpContext& op_context, const Tensor& gate,
                             const Tensor& x) {
  return MapWithVectors(
      op_context, [](auto open, auto value) { return open <= 0 ? 0 : value; },
      [](auto... arguments) { kernels::Gate(arguments...); }, gate, x);
}

// `x` where `gate` is positive or NaN, and zero elsewhere. The gate is a step,
// so it gets no gradient.
Variable Gate(const Variable& gate, const Variable& x) {
  const Variable step = gate.requires_grad() ? gate.Detach() : gate;
  return Operation("Gate", {&x, &step})
      .Run(
          [&](const OpContext& op_context) {
            return Gated(op_context, step.value(), x.value());
          },
          [](int /*operand*/, const Variable& gradient, const Variable& saved) {
            return Gate(saved, gradient);
          },
          &step);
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
        // The formula would give a NaN at zero.
        if (exponent == 0) return g * 0.0;
        return g * (exponent * Pow(in, exponent - 1));
      });
}

Variable Relu(const Variable& x) {
  return Operation("Relu", {&x})
      .Run(
          [&](const OpContext& op_context) {
            return Gated(op_context, x.value(), x.value());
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
