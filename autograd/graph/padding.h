#ifndef TANDEM_AUTOGRAD_GRAPH_PADDING_H_
#define TANDEM_AUTOGRAD_GRAPH_PADDING_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::internal {

// Says where a part lies in a whole that is zero elsewhere, as the gradient of
// a slice does in that of its operand.
//
// On the CPU such a gradient passes through the engine as only the part and its
// Padding. Adding it to another then touches only that part, so n slices of one
// Variable cost their own size, and not n times the whole. No other code sees
// it, since Variable::FromGradient fills in the zeros.
struct Padding {
  // Returns the whole, in new memory. `part` must be ready on the stream.
  absl::StatusOr<Tensor> Pad(const OpContext& op_context,
                             const Tensor& part) const;

  // Adds `part` to its place in `whole`. Both are on the CPU.
  absl::Status AddTo(const Tensor& whole, const Tensor& part) const;

  // Along `dim`, the part starts at `begin` and the whole has `extent`.
  int dim;
  int64_t begin;
  int64_t extent;
};

}  // namespace tandem::autograd::internal

#endif  // TANDEM_AUTOGRAD_GRAPH_PADDING_H_
