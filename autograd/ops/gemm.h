// Matrix products of tensors.

#ifndef TANDEM_AUTOGRAD_OPS_GEMM_H_
#define TANDEM_AUTOGRAD_OPS_GEMM_H_

#include "absl/status/statusor.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Multiplies [..., m, k] by [..., k, n], where the leading dimensions are
// equal. A transposed float32 view costs no copy.
absl::StatusOr<Tensor> Gemm(const OpContext& op_context, const Tensor& a,
                            const Tensor& b);

// Returns `tensor` if the product for its type can read its layout, or else a
// contiguous copy.
absl::StatusOr<Tensor> WithUsableLayout(const OpContext& op_context,
                                        const Tensor& tensor);

// Returns whether the gradient of `factor`, in its product with `other`, should
// be a DeferredProduct. It should if `factor` is a parameter, whose gradient
// has memory waiting for it. But `other` is read later then, so it must not be
// in a parameter's memory, which an optimizer in a hook could write meanwhile.
bool DefersGradientOf(const Variable& factor, const Variable& other);

// Returns the gradient MatMul(a, b), deferred if it can be: see
// graph/deferred_gradient.h. It is fit only to be given to the engine.
Variable DeferredProduct(const Variable& a, const Variable& b);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_GEMM_H_
