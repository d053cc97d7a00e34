// Matrix products, from oneDNN. Nothing else in Tandem includes that library.

#ifndef TANDEM_AUTOGRAD_OPS_GEMM_H_
#define TANDEM_AUTOGRAD_OPS_GEMM_H_

#include "absl/status/statusor.h"
#include "tandem/autograd/ops/op_context.h"

namespace tandem::autograd {

// [..., m, k] times [..., k, n]. Transposed views cost no copy.
absl::StatusOr<Tensor> Gemm(const OpContext& op_context, const Tensor& a,
                            const Tensor& b);

// See LimitMatMulThreads.
void LimitGemmThreads(int threads);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_GEMM_H_
