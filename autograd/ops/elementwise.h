// What the files of elementwise operations share.

#ifndef TANDEM_AUTOGRAD_OPS_ELEMENTWISE_H_
#define TANDEM_AUTOGRAD_OPS_ELEMENTWISE_H_

#include "tandem/autograd/ops/operation.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd {

// `function(T...)` of each element of `first` and the rest, which are alike.
template <typename F, typename... Tensors>
absl::StatusOr<Tensor> Map(const OpContext& op_context, F function,
                           const Tensor& first, const Tensors&... rest) {
  const auto kernel = [function](const Tensor& out, const auto&... inputs) {
    VisitReal(out, [&]<typename T>(std::type_identity<T>) {
      ForEachRow<T, 1 + sizeof...(inputs)>(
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

// The same for two operands, with `vector(const T*, const T*, T*, size_t)` for
// rows that are contiguous.
template <typename F, typename V>
absl::StatusOr<Tensor> MapWithVectors(const OpContext& op_context, F function,
                                      V vector, const Tensor& a,
                                      const Tensor& b) {
  const auto kernel = [=](const Tensor& out, const Tensor& x, const Tensor& y) {
    VisitReal(out, [&]<typename T>(std::type_identity<T>) {
      ForEachRow<T, 3>({&out, &x, &y}, [&](const auto& rows, int64_t length) {
        const auto& [to, left, right] = rows;
        if (left.stride == 1 && right.stride == 1) {
          return vector(left.data, right.data, to.data, length);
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

// scale * x + constant, under that name.
Variable Affine(const char* name, const Variable& x, double scale,
                double constant = 0);

// Undoes broadcasting: sums over the dimensions in which `shape` was stretched.
Variable SumTo(const char* name, const Variable& x, const Dims& shape);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_ELEMENTWISE_H_
