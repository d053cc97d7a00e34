#include "tandem/autograd/gemm.h"

#include <algorithm>
#include <utility>

#include "oneapi/dnnl/dnnl.h"
#include "tandem/autograd/math.h"
#include "tandem/core/status.h"

// Weak, so that they are null where oneDNN was built without OpenMP.
extern "C" [[gnu::weak]] int omp_get_max_threads();
extern "C" [[gnu::weak]] void omp_set_num_threads(int threads);

namespace tandem::autograd::math {
namespace {

// A matrix as BLAS takes it: by rows or by columns, with a gap between them.
struct BlasMatrix {
  Tensor tensor;
  char transposed;
  int64_t leading_dimension;
};

absl::StatusOr<BlasMatrix> ForBlas(const Tensor& matrix) {
  const auto shape = matrix.shape();
  const auto strides = matrix.strides();
  if (matrix.is_contiguous()) return BlasMatrix{matrix, 'N', shape[1]};
  if (strides[1] == 1 && strides[0] >= shape[1]) {
    return BlasMatrix{matrix, 'N', strides[0]};
  }
  if (strides[0] == 1 && strides[1] >= shape[0]) {
    return BlasMatrix{matrix, 'T', strides[1]};
  }
  TANDEM_ASSIGN_OR_RETURN(Tensor packed, matrix.Clone());
  return BlasMatrix{std::move(packed), 'N', shape[1]};
}

}  // namespace

absl::StatusOr<Tensor> MatMul(const Tensor& a, const Tensor& b) {
  if (a.ndim() != 2 || b.ndim() != 2 || a.shape()[1] != b.shape()[0]) {
    return InvalidArgument(
        "%s and %s are not matrices of shapes [m, k] and [k, n]", a.Describe(),
        b.Describe());
  }
  if (a.dtype() != DType::kFloat32) {
    return Unimplemented("only float32 is supported, not %s",
                         NameOf(a.dtype()));
  }
  const int64_t m = a.shape()[0];
  const int64_t k = a.shape()[1];
  const int64_t n = b.shape()[1];
  TANDEM_ASSIGN_OR_RETURN(Tensor product, NewResult({m, n}, {&a, &b}));
  if (m == 0 || k == 0 || n == 0) {
    Fill(0, product);
    return product;
  }
  TANDEM_ASSIGN_OR_RETURN(const BlasMatrix left, ForBlas(a));
  TANDEM_ASSIGN_OR_RETURN(const BlasMatrix right, ForBlas(b));
  const dnnl_status_t status = dnnl_sgemm(
      left.transposed, right.transposed, m, n, k, 1, left.tensor.data<float>(),
      left.leading_dimension, right.tensor.data<float>(),
      right.leading_dimension, 0, product.data<float>(), n);
  if (status != dnnl_success) {
    return absl::InternalError(absl::StrFormat(
        "oneDNN's sgemm failed with status %d", static_cast<int>(status)));
  }
  return product;
}

void LimitThreads(int threads) {
  if (omp_set_num_threads != nullptr) {
    omp_set_num_threads(std::clamp(threads, 1, omp_get_max_threads()));
  }
}

}  // namespace tandem::autograd::math
