// The node under FusedOp of autograd/fused.h. An operation uses it directly if
// it must allocate for itself, or defer a gradient.

#ifndef TANDEM_AUTOGRAD_OPS_FUSED_NODE_H_
#define TANDEM_AUTOGRAD_OPS_FUSED_NODE_H_

#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Returns the result, and appends to `saved` what the backward step needs
// besides the operands.
using FusedForward = absl::FunctionRef<absl::StatusOr<Tensor>(
    const OpContext&, std::vector<Tensor>& saved)>;

// Returns one gradient for each operand. That of an operand which requires none
// is ignored. The tensors are ready on the stream.
using FusedBackward = std::function<absl::StatusOr<Variables>(
    const OpContext&, const Variables& operands,
    const std::vector<Tensor>& saved, const Variable& gradient)>;

using ComposedFunction = std::function<Variable(absl::Span<const Variable>)>;

// Runs the operation `name` by `forward`, and records a node that calls
// `backward`. For float64 operands, and for the gradients of a pass that
// creates a graph, it uses `composed` instead: see FusedOp::composed.
Variable RunFused(const char* name, absl::Span<const Variable> operands,
                  FusedForward forward, FusedBackward backward,
                  ComposedFunction composed);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_FUSED_NODE_H_
