// The operators of autograd/ops.h that combine two Variables.

#include <functional>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/kernels/cpu/elementwise.h"

namespace tandem::autograd {
namespace {

// Returns a new tensor that holds the sum of the scaled `terms`. Works on a
// GPU.
absl::StatusOr<Tensor> LinearCombination(
    const OpContext& op_context, std::initializer_list<kernels::Term> terms) {
  absl::StatusOr<Tensor> result = op_context.NewLike(terms.begin()->tensor);
  if (!result.ok()) return result;
  absl::Status ran =
      kernels::CombineUnchecked(*result, terms, 0, op_context.stream);
  if (!ran.ok()) result = std::move(ran);
  return result;
}

// Expands `a` and `b` to their common shape, and calls `operation` on them.
// Expand has its own derivative, so the operators and their derivatives deal
// only with operands of one shape.
Variable BroadcastAndApply(const char* name, const Variable& a,
                           const Variable& b,
                           Variable (*operation)(const Variable&,
                                                 const Variable&)) {
  const Operation checked(name, {&a, &b});
  const std::optional<Dims> shape = BroadcastShapes(a.shape(), b.shape());
  if (!checked.ok() || !shape) {
    return checked.Fail(
        InvalidArgument("%s and %s do not broadcast to one shape",
                        a.value().Describe(), b.value().Describe()));
  }
  const auto expand = [&](const Variable& x) {
    return x.shape() == *shape ? x : Expand(x, *shape);
  };
  const Variable left = expand(a);
  const Variable right = expand(b);
  if (left.shape() == right.shape()) return operation(left, right);
  // An Expand has failed. Pass on its error.
  return Operation(name, {&left, &right}).Fail();
}

}  // namespace

Variable operator+(const Variable& a, const Variable& b) {
  if (a.shape() != b.shape()) return BroadcastAndApply("Add", a, b, operator+);
  return Operation("Add", {&a, &b})
      .Run(
          [&](const OpContext& op_context) {
            return LinearCombination(op_context,
                                     {{1, a.value()}, {1, b.value()}});
          },
          [](int /*operand*/, const Variable& gradient) { return gradient; });
}

Variable operator-(const Variable& a, const Variable& b) {
  if (a.shape() != b.shape()) {
    return BroadcastAndApply("Subtract", a, b, operator-);
  }
  return Operation("Subtract", {&a, &b})
      .Run(
          [&](const OpContext& op_context) {
            return LinearCombination(op_context,
                                     {{1, a.value()}, {-1, b.value()}});
          },
          [](int operand, const Variable& gradient) {
            return operand == 0 ? gradient : -gradient;
          });
}

Variable operator*(const Variable& a, const Variable& b) {
  if (a.shape() != b.shape()) {
    return BroadcastAndApply("Multiply", a, b, operator*);
  }
  return Operation("Multiply", {&a, &b})
      .Run(
          [&](const OpContext& op_context) {
            return MapWithVectors(
                op_context, std::multiplies(),
                [](auto... arguments) { kernels::Multiply(arguments...); },
                a.value(), b.value());
          },
          [](int operand, const Variable& gradient, const Variable& left,
             const Variable& right) {
            return gradient * (operand == 0 ? right : left);
          },
          // Each factor's gradient needs only the other factor.
          b.requires_grad() ? &a : nullptr, a.requires_grad() ? &b : nullptr);
}

Variable operator/(const Variable& a, const Variable& b) {
  if (a.shape() != b.shape()) {
    return BroadcastAndApply("Divide", a, b, operator/);
  }
  return Operation("Divide", {&a, &b})
      .Run(
          [&](const OpContext& op_context) {
            return Map(op_context, std::divides(), a.value(), b.value());
          },
          [](int operand, const Variable& gradient, const Variable& dividend,
             const Variable& divisor) {
            if (operand == 0) return gradient / divisor;
            return FusedMap(
                "Divide",
                [](double g, double x, auto y) {
                  return g * QuotientSlope(x, y);
                },
                [&] { return -gradient * (dividend / divisor / divisor); },
                gradient, dividend, divisor);
          },
          b.requires_grad() ? &a : nullptr, &b);
}

}  // namespace tandem::autograd
