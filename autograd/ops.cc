#include "tandem/autograd/ops.h"

#include <array>

#include "tandem/autograd/gemm.h"
#include "tandem/autograd/math.h"
#include "tandem/autograd/operation.h"

namespace tandem::autograd {
namespace {

Dims ShapeOf(const Variable& x) {
  return {x.value().shape().begin(), x.value().shape().end()};
}

// In a product each factor's gradient needs only the other factor, so that is
// saved only if the gradient is wanted.
std::array<Tensor, 2> OtherFactors(const Variable& a, const Variable& b) {
  return {a.requires_grad() ? b.value() : Tensor(),
          b.requires_grad() ? a.value() : Tensor()};
}

}  // namespace

Variable operator+(const Variable& a, const Variable& b) {
  return Operation<2>("Add", {&a, &b})
      .Run([&] { return math::Add(a.value(), b.value()); },
           [&](const Tensor& /*result*/) {
             return [shapes = std::array{ShapeOf(a), ShapeOf(b)}](
                        int operand, const Tensor& gradient) {
               return math::SumTo(gradient, shapes[operand]);
             };
           });
}

Variable operator*(const Variable& a, const Variable& b) {
  return Operation<2>("Multiply", {&a, &b})
      .Run([&] { return math::Multiply(a.value(), b.value()); },
           [&](const Tensor& /*result*/) {
             return [shapes = std::array{ShapeOf(a), ShapeOf(b)},
                     others = OtherFactors(a, b)](
                        int operand,
                        const Tensor& gradient) -> absl::StatusOr<Tensor> {
               TANDEM_ASSIGN_OR_RETURN(
                   const Tensor product,
                   math::Multiply(gradient, others[operand]));
               return math::SumTo(product, shapes[operand]);
             };
           });
}

Variable Relu(const Variable& x) {
  return Operation<1>("Relu", {&x})
      .Run([&] { return math::Gate(x.value(), x.value()); },
           [](const Tensor& result) {
             return [result](int /*operand*/, const Tensor& gradient) {
               return math::Gate(result, gradient);
             };
           });
}

Variable Sum(const Variable& x) {
  return Operation<1>("Sum", {&x})
      .Run(
          // The result must not share the operand's memory, as SumTo would let
          // it.
          [&] {
            return x.value().ndim() == 0 ? x.value().Clone()
                                         : math::SumTo(x.value(), {});
          },
          [&](const Tensor& /*result*/) {
            return
                [shape = ShapeOf(x)](int /*operand*/, const Tensor& gradient) {
                  return gradient.Expand(shape);
                };
          });
}

Variable MatMul(const Variable& a, const Variable& b) {
  return Operation<2>("MatMul", {&a, &b})
      .Run([&] { return math::MatMul(a.value(), b.value()); },
           [&](const Tensor& /*result*/) {
             return [others = OtherFactors(a, b)](
                        int operand,
                        const Tensor& gradient) -> absl::StatusOr<Tensor> {
               TANDEM_ASSIGN_OR_RETURN(const Tensor other,
                                       others[operand].Transpose(0, 1));
               return operand == 0 ? math::MatMul(gradient, other)
                                   : math::MatMul(other, gradient);
             };
           });
}

void LimitMatMulThreads(int threads) { math::LimitThreads(threads); }

}  // namespace tandem::autograd
