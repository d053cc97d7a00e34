// Helpers that the operations in this folder share: elementwise loops over
// tensors, and operations from which others are composed.

#ifndef TANDEM_AUTOGRAD_OPS_ELEMENTWISE_H_
#define TANDEM_AUTOGRAD_OPS_ELEMENTWISE_H_

#include "tandem/autograd/ops/operation.h"
#include "tandem/core/kernels/parallel/rows.h"

namespace tandem::autograd {

// Returns a new tensor in which each element is `function` of the corresponding
// elements of `first` and `rest`. All must have one shape and type. Gives
// Unimplemented on a GPU.
template <typename F, typename... Tensors>
absl::StatusOr<Tensor> Map(const OpContext& op_context, F function,
                           const Tensor& first, const Tensors&... rest) {
  const auto kernel = [function](const Tensor& out, const auto&... inputs) {
    VisitFloatType(out, [&]<typename T>(std::type_identity<T>) {
      kernels::ForEachRowInParallel<T, 1 + sizeof...(inputs)>(
          {&out, &inputs...}, [&](const auto& rows, int64_t length) {
            std::apply(
                [&](const Row<T>& to, const auto&... from) {
                  for (int64_t i = 0; i < length; ++i) {
                    to[i] = function(from[i]...);
                  }
                },
                rows);
          });
    });
  };
  TANDEM_ASSIGN_OR_RETURN(Tensor result, op_context.NewLike(first));
  TANDEM_RETURN_IF_ERROR(
      RunOnHost(op_context.stream, kernel, result, first, rest...));
  return result;
}

// Does what Map does for two operands, but calls the faster
// `vector_kernel(const T* a, const T* b, T* out, size_t count)` for rows that
// are contiguous in both.
template <typename F, typename V>
absl::StatusOr<Tensor> MapWithVectors(const OpContext& op_context, F function,
                                      V vector_kernel, const Tensor& a,
                                      const Tensor& b) {
  const auto kernel = [=](const Tensor& out, const Tensor& x, const Tensor& y) {
    VisitFloatType(out, [&]<typename T>(std::type_identity<T>) {
      kernels::ForEachRowInParallel<T, 3>(
          {&out, &x, &y}, [&](const auto& rows, int64_t length) {
            const auto& [to, left, right] = rows;
            if (left.stride == 1 && right.stride == 1) {
              return vector_kernel(left.data, right.data, to.data, length);
            }
            for (int64_t i = 0; i < length; ++i) {
              to[i] = function(left[i], right[i]);
            }
          });
    });
  };
  absl::StatusOr<Tensor> result = op_context.NewLike(a);
  if (!result.ok()) return result;
  absl::Status ran = RunOnHost(op_context.stream, kernel, *result, a, b);
  if (!ran.ok()) result = std::move(ran);
  return result;
}

// Returns `formula` of the corresponding elements of `operands`, as an
// operation called `name`. This is for derivatives whose intermediate values
// may leave the range of float32, or be 0 * infinity: `formula` can work in
// double, and can treat such cases apart.
//
// `composed()` returns the same function, built from other operations. It is
// called only if history is recorded, and supplies the higher derivatives.
template <typename F, typename Composed, typename... Operands>
Variable FusedMap(const char* name, F formula, Composed composed,
                  const Operands&... operands) {
  return Operation(name, {&operands...})
      .RunWithHistoryOf(
          [&](const OpContext& op_context) {
            return Map(op_context, formula, operands.value()...);
          },
          composed);
}

// Returns the derivative of a / x with respect to `x`. The square of a float
// always fits in a double, which saves a division.
inline double QuotientSlope(double a, float x) { return -a / (double{x} * x); }
inline double QuotientSlope(double a, double x) { return -a / x / x; }

// Sums `x` down to `shape`, which must broadcast to the shape of `x`, and
// divides by `divisor`, as an operation called `name`. With a divisor of 1 this
// is the derivative of broadcasting.
Variable SumTo(const char* name, const Variable& x, const Dims& shape,
               double divisor = 1);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_ELEMENTWISE_H_
