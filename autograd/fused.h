// Fused operations: one kernel for the result, and one for all the gradients.
// Tandem's own LayerNorm, attention and activations are written
// with this header, so yours cost no more. examples/fused_op is a complete one.
//
// The kernels work on float32 in host memory. For any other kind of operation,
// see function.h.

#ifndef TANDEM_AUTOGRAD_FUSED_H_
#define TANDEM_AUTOGRAD_FUSED_H_

#include <cstddef>
#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/kernels/parallel.h"  // IWYU pragma: export
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// The description of one call of a fused operation. Run allocates the tensors,
// calls the kernels in stream order and records the history.
//
// The functions may run later and on other threads, so they must capture by
// value. They may throw, and may use kernels::ParallelFor.
struct FusedOp {
  // What a kernel reads and writes. All are float32, and contiguous except as
  // `accepts_row_strides` allows.
  struct Tensors {
    // These return the first element of one of the members below.
    const float* operand(size_t i) const { return operands[i].data<float>(); }
    float* output(size_t i = 0) const { return outputs[i].data<float>(); }
    const float* gradient() const { return result_gradient.data<float>(); }

    std::vector<Tensor> operands;

    // What the kernel must set: for `forward` the result, and for `backward`
    // the gradient of each operand.
    std::vector<Tensor> outputs;

    // One for each of `saved_shapes`. `forward` sets them for `backward`.
    std::vector<Tensor> saved;

    Tensor result_gradient;  // Only for `backward`.
  };
  using Kernel = std::function<absl::Status(const Tensors&)>;

  // Returns the result for `operands`, of which there must be at least one. It
  // carries their error, or a kernel's, if there is one.
  Variable Run(absl::Span<const Variable> operands) &&;

  // For error messages. It must outlive the graph, as a string literal does.
  const char* name = "FusedOp";

  Dims shape;  // That of the result.
  std::vector<Dims> saved_shapes;

  // Lets the kernels receive an operand that is not contiguous, in place of a
  // copy, if it is a batch of row-major matrices that may have gaps between
  // their rows. The strides of the dimensions before the last two may then be
  // anything, even 0.
  bool accepts_row_strides = false;

  Kernel forward;
  Kernel backward;

  // The same function of the operands, composed of other operations. It gives
  // the higher derivatives, and it replaces the kernels for float64 operands,
  // which makes it the reference for a test. Without it, both are
  // Unimplemented.
  std::function<Variable(absl::Span<const Variable>)> composed;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_FUSED_H_
