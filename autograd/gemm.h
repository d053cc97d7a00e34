// Matrix products, from oneDNN. Nothing else in Tandem includes that library.

#ifndef TANDEM_AUTOGRAD_GEMM_H_
#define TANDEM_AUTOGRAD_GEMM_H_

#include "absl/status/statusor.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::math {

// The product of two float32 matrices. Transposed views cost no copy.
absl::StatusOr<Tensor> MatMul(const Tensor& a, const Tensor& b);

// See LimitMatMulThreads in ops.h.
void LimitThreads(int threads);

}  // namespace tandem::autograd::math

#endif  // TANDEM_AUTOGRAD_GEMM_H_
