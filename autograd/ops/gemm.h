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

// How the backward step of a product computes the gradient of one factor, which
// is a product with the other. A parameter's is deferred, since there is memory
// waiting for it.
class FactorGradient {
 public:
  FactorGradient(const Variable& factor, const Variable& other);

  // These return MatMul(other, gradient) and MatMul(gradient, other), where
  // either may have been transposed. The result is fit only to be given to the
  // engine.
  Variable OtherTimes(const Variable& other, const Variable& gradient) const {
    return Multiply(Kept(other), gradient);
  }
  Variable TimesOther(const Variable& gradient, const Variable& other) const {
    return Multiply(gradient, Kept(other));
  }

 private:
  Variable Kept(const Variable& other) const;
  Variable Multiply(const Variable& a, const Variable& b) const;

  // A deferred product reads the other factor later. If that is a constant or
  // in a parameter's memory, a hook may write it meanwhile, so it is copied.
  // The gradient is then deferred only if it is larger than the copy.
  bool copies_other_;
  bool defers_;
};

// Returns the gradient MatMul(a, b), deferred if it can be: see
// graph/deferred_gradient.h. It is fit only to be given to the engine.
Variable DeferredProduct(const Variable& a, const Variable& b);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_GEMM_H_
