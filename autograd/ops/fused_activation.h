#ifndef TANDEM_AUTOGRAD_OPS_FUSED_ACTIVATION_H_
#define TANDEM_AUTOGRAD_OPS_FUSED_ACTIVATION_H_

#include <cstdint>

#include "tandem/autograd/fused.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/core/kernels/nn/activations.h"

namespace tandem::autograd {

// Returns `activation` of each element of `x`, as an operation called `name`.
// `composed` is the same function: see FusedOp::composed.
inline Variable FusedActivation(const char* name,
                                kernels::Activation activation,
                                Variable (*composed)(const Variable&),
                                const Variable& x) {
  const int64_t count = x.value().numel();
  FusedOp op = {.name = name, .shape = ShapeOf(x)};
  op.forward = [=](const FusedOp::Tensors& t) {
    kernels::ParallelFor(count, kernels::GrainFor(4),
                         [&](int64_t begin, int64_t end) {
                           kernels::Activate(activation, t.operand(0) + begin,
                                             t.output() + begin, end - begin);
                         });
    return absl::OkStatus();
  };
  op.backward = [=](const FusedOp::Tensors& t) {
    kernels::ParallelFor(
        count, kernels::GrainFor(4), [&](int64_t begin, int64_t end) {
          kernels::ActivateBackward(activation, t.operand(0) + begin,
                                    t.gradient() + begin, t.output() + begin,
                                    end - begin);
        });
    return absl::OkStatus();
  };
  op.composed = [=](absl::Span<const Variable> in) { return composed(in[0]); };
  return std::move(op).Run({x});
}

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_FUSED_ACTIVATION_H_
