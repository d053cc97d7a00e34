// Implements autograd/matmul.h, by reducing every case to a product of two
// batches of matrices for Gemm.

#include "tandem/autograd/matmul.h"

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/gemm.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/core/kernels/parallel.h"

namespace tandem::autograd {
namespace {

// Returns the shape of `x` without its last two dimensions.
absl::Span<const int64_t> BatchShape(const Variable& x) {
  return x.shape().first(x.shape().size() -
                         std::min<size_t>(x.shape().size(), 2));
}

// Multiplies [..., m, k] by [..., k, n], where the batch shapes are equal.
Variable BatchedProduct(const Variable& a, const Variable& b) {
  return Operation("MatMul", {&a, &b})
      .Run(
          [&](const OpContext& op_context) {
            return Gemm(op_context, a.value(), b.value());
          },
          [of_a = FactorGradient(a, b), of_b = FactorGradient(b, a)](
              int operand, const Variable& gradient, const Variable& left,
              const Variable& right) {
            return operand == 0 ? of_a.TimesOther(gradient, Transpose(right))
                                : of_b.OtherTimes(Transpose(left), gradient);
          },
          b.requires_grad() ? &a : nullptr, a.requires_grad() ? &b : nullptr);
}

// Broadcasts `x`, which has at least two dimensions, to the batch shape
// `batch`.
Variable ExpandBatch(const Variable& x, Dims batch) {
  if (BatchShape(x) == batch) return x;
  batch.insert(batch.end(), x.shape().end() - 2, x.shape().end());
  return Expand(x, batch);
}

}  // namespace

Variable MatMul(const Variable& a, const Variable& b) {
  const Operation checked("MatMul", {&a, &b});
  const int a_dims = a.value().ndim();
  const int b_dims = b.value().ndim();
  const std::optional<Dims> batch =
      BroadcastShapes(BatchShape(a), BatchShape(b));
  if (!checked.ok() || a_dims == 0 || b_dims == 0 || !batch ||
      a.shape().back() != b.shape()[std::max(b_dims - 2, 0)]) {
    return checked.Fail(
        InvalidArgument("%s and %s do not fit as [..., m, k] and [..., k, n]",
                        a.value().Describe(), b.value().Describe()));
  }
  if (a_dims >= 2 && b_dims >= a_dims) {
    return BatchedProduct(ExpandBatch(a, *batch), ExpandBatch(b, *batch));
  }

  // What remains has a vector operand, or more dimensions on the left. Multiply
  // as matrices, and reshape the product to `shape`.
  Dims shape = *batch;
  int64_t rows = 1;
  for (const int64_t extent : a.shape().first(a_dims - 1)) rows *= extent;
  if (a_dims >= 2) shape.push_back(a.shape()[a_dims - 2]);
  if (b_dims >= 2) shape.push_back(b.shape().back());
  const int64_t depth = a.shape().back();
  // With a single matrix on the right, a batch on the left can be treated as
  // one tall matrix.
  const Variable left =
      a_dims == 1 || b_dims <= 2 ? Reshape(a, {rows, depth}) : a;
  const Variable right = b_dims == 1 ? Reshape(b, {depth, 1}) : b;
  if (!left.status().ok()) return checked.Fail(left.status());
  const Dims product_batch = b_dims <= 2 ? Dims() : *batch;
  return Reshape(BatchedProduct(ExpandBatch(left, product_batch),
                                ExpandBatch(right, product_batch)),
                 shape);
}

void LimitMatMulThreads(int threads) { kernels::LimitThreads(threads); }

}  // namespace tandem::autograd
