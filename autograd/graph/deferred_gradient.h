#ifndef TANDEM_AUTOGRAD_GRAPH_DEFERRED_GRADIENT_H_
#define TANDEM_AUTOGRAD_GRAPH_DEFERRED_GRADIENT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::internal {

// A gradient on the CPU that is not computed until its destination is known.
// It is a sum of terms, each of which is a function and that function's inputs:
// a matrix product, the rows of an embedding, or a slice padded with zeros.
//
// Whoever receives one computes it straight into its own memory: a gradient
// that it is added to, a parameter's sum, a data-parallel bucket, or a few rows
// at a time into a buffer. A tensor of the parameter's size and a copy of it
// are thus saved. Other code never sees one: Variable::FromGradient evaluates
// it.
//
// Thread-compatible.
class DeferredGradient {
 public:
  // Sets `rows`, which is contiguous and not empty, to as many of a term's rows
  // as it has, from `first_row` on. Rows are the indices of dimension 0. With
  // `accumulate`, adds to it instead. A gradient with no dimensions is always
  // written whole.
  using Writer = std::function<absl::Status(
      const Tensor& rows, int64_t first_row, bool accumulate)>;

  // Makes a gradient of one term. `inputs` are the tensors that `write` holds
  // and reads. The first gives the gradient its type and its allocator.
  DeferredGradient(Dims shape, absl::Span<const Tensor* const> inputs,
                   Writer write);

  // Returns `scale` times `gradient`, which has been computed already.
  static DeferredGradient Of(const Tensor& gradient, double scale = 1);

  // Adds the terms of `other`, which has the same shape and type.
  void Append(const DeferredGradient& other);

  // Returns whether the inputs of both gradients take no more memory than one
  // evaluated gradient would.
  bool IsCheaperToAppend(const DeferredGradient& other) const;

  // Does what a Writer does, for the sum of all the terms. `rows` may overlap
  // the inputs.
  absl::Status WriteRows(const Tensor& rows, int64_t first_row,
                         bool accumulate) const;

  // Returns the gradient in a new, contiguous tensor.
  absl::StatusOr<Tensor> Evaluate() const;

 private:
  Dims shape_;
  DType dtype_;
  Allocator allocator_;
  std::vector<Writer> terms_;
  std::vector<Storage> inputs_;
  size_t input_bytes_ = 0;
};

// Returns whether the backward step that is running may defer a gradient that
// it computes from `gradient`: that is on the CPU, and no history is recorded.
bool CanDefer(const Variable& gradient);

// Sets `out` to scale * x, or with `accumulate`, adds that to it.
absl::Status WriteScaled(const Tensor& out, double scale, const Tensor& x,
                         bool accumulate);

}  // namespace tandem::autograd::internal

#endif  // TANDEM_AUTOGRAD_GRAPH_DEFERRED_GRADIENT_H_
