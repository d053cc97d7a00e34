#include "tandem/autograd/ops/gemm.h"

#include <algorithm>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/matmul.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/sgemm.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/kernels/parallel.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd {
namespace {

absl::Status MultiplyMatrices(const Matrix<float>& out, const Matrix<float>& a,
                              const Matrix<float>& b) {
  return Sgemm(out, a, b);
}

// oneDNN has no product in float64. `b` must be row-major.
absl::Status MultiplyMatrices(const Matrix<double>& out,
                              const Matrix<double>& a,
                              const Matrix<double>& b) {
  for (int64_t i = 0; i < out.rows; ++i) {
    std::fill_n(out.Row(i), out.columns, 0);
    for (int64_t k = 0; k < a.columns; ++k) {
      kernels::Linear(1, out.Row(i), a.Row(i)[k * a.column_stride], b.Row(k),
                      out.Row(i), out.columns);
    }
  }
  return absl::OkStatus();
}

// Computes every matrix of the batch product = a * b. The threads divide the
// batch if it has enough matrices, and otherwise each matrix.
absl::Status MultiplyAll(const Tensor& product, const Tensor& a,
                         const Tensor& b) {
  const int64_t elements = product.shape().end()[-2] * product.shape().back();
  const int64_t count = product.numel() / elements;
  // A vector instruction does about this many multiplications.
  constexpr int kLanes = 16;
  const int threads = SgemmThreadCount();
  int64_t grain = kernels::GrainFor(elements / kLanes * a.shape().back());
  // A loop has no more threads than ranges.
  if (threads < kernels::ThreadCount()) grain = (count - 1) / threads + 1;
  if (count < threads) grain = count;
  return kernels::TryParallelFor(count, grain, [&](int64_t begin, int64_t end) {
    return VisitFloatType(product, [&]<typename T>(std::type_identity<T>) {
      for (int64_t i = begin; i < end; ++i) {
        TANDEM_RETURN_IF_ERROR(MultiplyMatrices(Matrix<T>::Of(product, i),
                                                Matrix<T>::Of(a, i),
                                                Matrix<T>::Of(b, i)));
      }
      return absl::OkStatus();
    });
  });
}

bool HasUsableLayout(const Tensor& tensor) {
  const auto matrix = Matrix<std::byte>::Of(tensor);
  return matrix.is_row_major() ||
         (matrix.is_column_major() && tensor.dtype() == DType::kFloat32);
}

// Returns whether a deferred product can have `factor` as one of its two.
bool SuitsDeferredProduct(const Variable& factor) {
  const Tensor& value = factor.value();
  return internal::CanDefer(factor) && value.dtype() == DType::kFloat32 &&
         value.ndim() == 2 && value.numel() > 0;
}

}  // namespace

absl::StatusOr<Tensor> WithUsableLayout(const OpContext& op_context,
                                        const Tensor& tensor) {
  if (HasUsableLayout(tensor)) return tensor;
  return op_context.Copy(tensor);
}

absl::StatusOr<Tensor> Gemm(const OpContext& op_context, const Tensor& a,
                            const Tensor& b) {
  Dims shape(a.shape().begin(), a.shape().end());
  shape.back() = b.shape().back();
  if (a.numel() == 0 || b.numel() == 0) {
    return op_context.Full(shape, a.dtype(), 0);
  }
  TANDEM_ASSIGN_OR_RETURN(Tensor product, op_context.New(shape, a.dtype()));
  TANDEM_ASSIGN_OR_RETURN(const Tensor left, WithUsableLayout(op_context, a));
  TANDEM_ASSIGN_OR_RETURN(const Tensor right, WithUsableLayout(op_context, b));
  TANDEM_RETURN_IF_ERROR(
      RunOnHost(op_context.stream, MultiplyAll, product, left, right));
  return product;
}

FactorGradient::FactorGradient(const Variable& factor, const Variable& other)
    : copies_other_(!VariableAccess::IsGuarded(other)),
      defers_(
          VariableAccess::LeafOf(factor) != nullptr &&
          (!copies_other_ || other.value().numel() < factor.value().numel())) {}

Variable FactorGradient::Kept(const Variable& other) const {
  if (!defers_ || !copies_other_ || !SuitsDeferredProduct(other)) return other;
  // A copy of a transposed matrix is fastest in that same layout.
  return other.value().is_contiguous() ? other * 1.0
                                       : Transpose(Transpose(other) * 1.0);
}

Variable FactorGradient::Multiply(const Variable& a, const Variable& b) const {
  return defers_ ? DeferredProduct(a, b) : MatMul(a, b);
}

Variable DeferredProduct(const Variable& a, const Variable& b) {
  if (!SuitsDeferredProduct(a) || !SuitsDeferredProduct(b)) return MatMul(a, b);
  const auto usable = [](const Tensor& x) {
    return WithUsableLayout(OpContext::Of(x), x);
  };
  const absl::StatusOr<Tensor> usable_a = usable(a.value());
  const absl::StatusOr<Tensor> usable_b =
      usable_a.ok() ? usable(b.value()) : usable_a;
  if (!usable_b.ok()) return Variable::Failed(usable_b.status());
  const Tensor& left = *usable_a;
  const Tensor& right = *usable_b;
  const auto versions = [](const Tensor& x, const Tensor& y) {
    return std::pair(x.storage().version(), y.storage().version());
  };
  const auto write = [=, expected = versions(left, right)](const Tensor& rows,
                                                           int64_t first_row,
                                                           bool accumulate) {
    if (versions(left, right) != expected) {
      return FailedPrecondition(
          "a factor of its gradient, %s times %s, has been changed in place",
          left.Describe(), right.Describe());
    }
    using Floats = Matrix<float>;
    return Sgemm(Floats::Of(rows),
                 Floats::Of(left).Rows(first_row, first_row + rows.shape()[0]),
                 Floats::Of(right), {.accumulate = accumulate});
  };
  return VariableAccess::Defer(
      {{left.shape()[0], right.shape()[1]}, {&left, &right}, write});
}

}  // namespace tandem::autograd
