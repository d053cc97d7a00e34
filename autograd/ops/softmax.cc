// Softmax and LogSoftmax of autograd/ops.h. The functions on one row have a
// vector form for float32, and a plain one for float64.

#include "tandem/core/kernels/nn/softmax.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/core/kernels/cpu/elementwise.h"

namespace tandem::autograd {
namespace {

// Writes to `out` the softmax of `length` elements, or its logarithm if
// `takes_log` is set.
void SoftmaxOfRow(bool takes_log, int64_t length, float* out, const float* x) {
  const kernels::SoftmaxNormalizer normalizer =
      kernels::FindSoftmaxNormalizer(x, length);
  if (!takes_log) return kernels::ApplySoftmax(x, normalizer, 1, out, length);
  const float log_sum = std::log(normalizer.sum);
  kernels::Affine(1, x, -normalizer.largest, out, length);
  kernels::Affine(1, out, -log_sum, out, length);
}
void SoftmaxOfRow(bool takes_log, int64_t length, double* out,
                  const double* x) {
  // Shifting by the largest keeps the exponentials finite.
  const double largest = *std::max_element(x, x + length);
  double total = 0;
  for (int64_t i = 0; i < length; ++i) {
    total += out[i] = std::exp(x[i] - largest);
  }
  const double normalizer = takes_log ? std::log(total) : total;
  for (int64_t i = 0; i < length; ++i) {
    out[i] = takes_log ? x[i] - largest - normalizer : out[i] / normalizer;
  }
}

// Writes to `out` the gradient of the operand of SoftmaxOfRow, given its result
// `y` and that result's gradient `g`.
template <typename T>
void SoftmaxGradientOfRow(bool takes_log, int64_t length, T* out, const T* g,
                          const T* y) {
  if (takes_log) {
    const auto total = static_cast<T>(std::accumulate(g, g + length, 0.0));
    for (int64_t i = 0; i < length; ++i) out[i] = g[i] - std::exp(y[i]) * total;
  } else if constexpr (std::is_same_v<T, float>) {
    kernels::SoftmaxBackward(y, g, out, length);
  } else {
    const double dot = std::inner_product(g, g + length, y, 0.0);
    for (int64_t i = 0; i < length; ++i) out[i] = y[i] * (g[i] - dot);
  }
}

// Returns a new tensor, each of whose rows along the last dimension is written
// by `function(length, out, rows...)` from the same row of each operand.
template <typename F, typename... Tensors>
absl::StatusOr<Tensor> MapRows(const OpContext& op_context, F function,
                               const Tensor& first, const Tensors&... rest) {
  const auto kernel = [function](const Tensor& out, const auto&... inputs) {
    if (out.numel() == 0) return;
    const int64_t length = out.shape().back();
    VisitFloatType(out, [&]<typename T>(std::type_identity<T>) {
      kernels::ParallelFor(out.numel() / length, kernels::GrainFor(length),
                           [&](int64_t begin, int64_t end) {
                             for (int64_t row = begin; row < end; ++row) {
                               function(
                                   length, out.data<T>() + row * length,
                                   inputs.template data<T>() + row * length...);
                             }
                           });
    });
  };
  const auto run = [&](const auto&... dense) -> absl::StatusOr<Tensor> {
    for (const auto* each : {&dense...}) TANDEM_RETURN_IF_ERROR(each->status());
    TANDEM_ASSIGN_OR_RETURN(Tensor result, op_context.NewLike(first));
    TANDEM_RETURN_IF_ERROR(
        RunOnHost(op_context.stream, kernel, result, *dense...));
    return result;
  };
  return run(op_context.Contiguous(first), op_context.Contiguous(rest)...);
}

// Returns the gradient of a softmax's operand along the last dimension.
Variable SoftmaxGradient(const char* name, bool takes_log, const Variable& g,
                         const Variable& y) {
  return Operation(name, {&g, &y})
      .RunWithHistoryOf(
          [&](const OpContext& op_context) {
            return MapRows(
                op_context,
                [=](auto... row) { SoftmaxGradientOfRow(takes_log, row...); },
                g.value(), y.value());
          },
          [&] {
            return takes_log ? g - Exp(y) * Sum(g, {-1}, /*keep_dims=*/true)
                             : y * (g - Sum(g * y, {-1}, /*keep_dims=*/true));
          });
}

// Implements Softmax and, if `takes_log` is set, LogSoftmax. Any dimension but
// the last is first transposed to the end.
Variable SoftmaxOver(const Variable& x, int given_dim, bool takes_log) {
  const char* const name = takes_log ? "LogSoftmax" : "Softmax";
  const Operation operation(name, {&x});
  const absl::StatusOr<int> dim = ResolveDim(x.value(), given_dim);
  if (!operation.ok() || !dim.ok()) return operation.Fail(dim.status());
  if (*dim != x.value().ndim() - 1) {
    return Transpose(SoftmaxOver(Transpose(x, *dim, -1), -1, takes_log), *dim,
                     -1);
  }
  return operation.Run(
      [&](const OpContext& op_context) {
        return MapRows(
            op_context, [=](auto... row) { SoftmaxOfRow(takes_log, row...); },
            x.value());
      },
      [=](int /*operand*/, const Variable& g, const Variable& y) {
        return SoftmaxGradient(name, takes_log, g, y);
      },
      Operation::Result());
}

}  // namespace

Variable Softmax(const Variable& x, int dim) {
  return SoftmaxOver(x, dim, /*takes_log=*/false);
}

Variable LogSoftmax(const Variable& x, int dim) {
  return SoftmaxOver(x, dim, /*takes_log=*/true);
}

}  // namespace tandem::autograd
