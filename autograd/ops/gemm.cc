#include "tandem/autograd/ops/gemm.h"

#include <algorithm>

#include "oneapi/dnnl/dnnl.h"
#include "tandem/autograd/ops/gemm_resources.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd {
namespace {

// A tensor seen as a batch of matrices, which are its last two dimensions. The
// stride of a dimension of extent 1 is arbitrary, so the constructor replaces
// it with that of a row-major matrix.
struct MatrixBatch {
  explicit MatrixBatch(const Tensor& whole)
      : tensor(whole),
        rows(whole.shape().end()[-2]),
        columns(whole.shape().back()),
        row_stride(rows == 1 ? columns : whole.strides().end()[-2]),
        column_stride(columns == 1 ? 1 : whole.strides().back()) {}

  // BLAS accepts row-major and column-major matrices, which may have gaps
  // between their rows or columns.
  bool is_row_major() const {
    return column_stride == 1 && row_stride >= columns;
  }
  bool is_column_major() const {
    return row_stride == 1 && column_stride >= rows;
  }

  // transposed and leading_dimension return BLAS's arguments for this layout.
  char transposed() const { return is_row_major() ? 'N' : 'T'; }
  int64_t leading_dimension() const {
    return is_row_major() ? row_stride : column_stride;
  }

  // Returns the first element of matrix number `index` of the batch.
  template <typename T>
  T* At(int64_t index) const {
    T* first = tensor.data<T>();
    for (int dim = tensor.ndim() - 2; dim-- > 0; index /= tensor.shape()[dim]) {
      first += index % tensor.shape()[dim] * tensor.strides()[dim];
    }
    return first;
  }

  const Tensor& tensor;
  const int64_t rows;
  const int64_t columns;
  const int64_t row_stride;
  const int64_t column_stride;
};

// Computes matrix number `index` of out = a * b in float32, with oneDNN.
absl::Status MultiplyFloats(const MatrixBatch& out, const MatrixBatch& a,
                            const MatrixBatch& b, int64_t index) {
  const dnnl_status_t status = dnnl_sgemm(
      a.transposed(), b.transposed(), out.rows, out.columns, a.columns, 1,
      a.At<float>(index), a.leading_dimension(), b.At<float>(index),
      b.leading_dimension(), 0, out.At<float>(index), out.columns);
  if (status == dnnl_success) return absl::OkStatus();
  if (status == dnnl_out_of_memory) return SystemError("oneDNN", ENOMEM);
  return absl::InternalError(absl::StrFormat(
      "oneDNN's sgemm failed with status %d", static_cast<int>(status)));
}

// Computes matrix number `index` of out = a * b in float64, for which oneDNN
// has no product. `b` must be row-major.
void MultiplyDoubles(const MatrixBatch& out, const MatrixBatch& a,
                     const MatrixBatch& b, int64_t index) {
  const double* const left = a.At<double>(index);
  const double* const right = b.At<double>(index);
  for (int64_t i = 0; i < out.rows; ++i) {
    double* const row = out.At<double>(index) + i * out.columns;
    std::fill_n(row, out.columns, 0);
    for (int64_t k = 0; k < a.columns; ++k) {
      kernels::Linear(1, row, left[i * a.row_stride + k * a.column_stride],
                      right + k * b.row_stride, row, out.columns);
    }
  }
}

// Computes every matrix of the batch product = left * right.
absl::Status MultiplyAll(const Tensor& product, const Tensor& left,
                         const Tensor& right) {
  const MatrixBatch out(product);
  const MatrixBatch a(left);
  const MatrixBatch b(right);
  const int64_t count = product.numel() / (out.rows * out.columns);
  if (product.dtype() == DType::kFloat64) {
    for (int64_t i = 0; i < count; ++i) MultiplyDoubles(out, a, b, i);
    return absl::OkStatus();
  }
  const GemmResources resources(static_cast<double>(out.rows * out.columns) *
                                static_cast<double>(a.columns));
  TANDEM_RETURN_IF_ERROR(resources.CheckMemory());
  for (int64_t i = 0; i < count; ++i) {
    TANDEM_RETURN_IF_ERROR(MultiplyFloats(out, a, b, i));
  }
  return absl::OkStatus();
}

// Returns `tensor` if the routine for its type can read its layout, or else a
// contiguous copy.
absl::StatusOr<Tensor> WithUsableLayout(const OpContext& op_context,
                                        const Tensor& tensor) {
  const MatrixBatch batch(tensor);
  if (batch.is_row_major() ||
      (batch.is_column_major() && tensor.dtype() == DType::kFloat32)) {
    return tensor;
  }
  return op_context.Copy(tensor);
}

}  // namespace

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

}  // namespace tandem::autograd
