// Matrix products of tensors. gemm.cc is the only file in Tandem that includes
// oneDNN.

#ifndef TANDEM_AUTOGRAD_OPS_GEMM_H_
#define TANDEM_AUTOGRAD_OPS_GEMM_H_

#include "absl/status/statusor.h"
#include "tandem/autograd/ops/op_context.h"

namespace tandem::autograd {

// Multiplies [..., m, k] by [..., k, n], where the leading dimensions are
// equal. A transposed float32 view costs no copy.
absl::StatusOr<Tensor> Gemm(const OpContext& op_context, const Tensor& a,
                            const Tensor& b);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_GEMM_H_
