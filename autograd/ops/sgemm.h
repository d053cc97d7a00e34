// The float32 matrix product on plain memory. sgemm.cc is the only file in
// Tandem that includes oneDNN.

#ifndef TANDEM_AUTOGRAD_OPS_SGEMM_H_
#define TANDEM_AUTOGRAD_OPS_SGEMM_H_

#include <cstdint>

#include "absl/status/status.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// A view of a matrix. Strides are in elements.
template <typename T>
struct Matrix {
  // Returns matrix number `index` of `tensor`, whose last two dimensions are
  // those of its matrices. The stride of a dimension of extent 1 is arbitrary,
  // so it is replaced with that of a row-major matrix.
  static Matrix Of(const Tensor& tensor, int64_t index = 0) {
    T* first = tensor.data<T>();
    for (int dim = tensor.ndim() - 2; index > 0; index /= tensor.shape()[dim]) {
      --dim;
      first += index % tensor.shape()[dim] * tensor.strides()[dim];
    }
    const int64_t rows = tensor.shape().end()[-2];
    const int64_t columns = tensor.shape().back();
    return {first, rows, columns,
            rows == 1 ? columns : tensor.strides().end()[-2],
            columns == 1 ? 1 : tensor.strides().back()};
  }

  Matrix Transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
  Matrix Rows(int64_t begin, int64_t end) const {
    return {Row(begin), end - begin, columns, row_stride, column_stride};
  }
  Matrix Columns(int64_t begin, int64_t end) const {
    return Transposed().Rows(begin, end).Transposed();
  }
  T* Row(int64_t row) const { return data + row * row_stride; }

  // BLAS accepts row-major and column-major matrices, which may have gaps
  // between their rows or columns.
  bool is_row_major() const {
    return column_stride == 1 && row_stride >= columns;
  }
  bool is_column_major() const { return Transposed().is_row_major(); }

  T* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

struct SgemmOptions {
  float scale = 1;
  bool accumulate = false;  // Whether to add to `out`, instead of setting it.
};

// Returns how many threads the calling thread's products may use.
int SgemmThreadCount();

// Sets out = scale * a * b, on the threads of core/kernels/parallel.h. `out`
// must be row-major, `a` and `b` row-major or column-major, and none empty.
absl::Status Sgemm(const Matrix<float>& out, const Matrix<float>& a,
                   const Matrix<float>& b, SgemmOptions options = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_SGEMM_H_
