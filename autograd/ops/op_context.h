// OpContext, which says on which stream tensors are computed and from which
// allocator they come, and small helpers on tensors. Nothing here depends on
// Variable.

#ifndef TANDEM_AUTOGRAD_OPS_OP_CONTEXT_H_
#define TANDEM_AUTOGRAD_OPS_OP_CONTEXT_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// A stream to compute on, and an allocator of that stream's device for the
// results. The default is the CPU and its heap.
//
// Throughout autograd, a tensor is ready on the stream of its own storage. Work
// on any other stream must call WaitAndRecordUse first.
struct OpContext {
  // Returns the stream of the memory of `tensor`, and the allocator for results
  // that are computed from it.
  static OpContext Of(const Tensor& tensor) {
    return {tensor.storage().stream(),
            tensor.storage().allocator_for_results()};
  }

  // Makes `tensor` safe to use on `stream`: orders `stream` after the tensor's
  // own stream, and keeps the memory from being reused until `stream` has
  // finished with it. If `stream` is the CPU's, the call blocks instead.
  void WaitAndRecordUse(const Tensor& tensor) const;

  // New and NewLike return an uninitialised, contiguous tensor on `stream`.
  absl::StatusOr<Tensor> New(absl::Span<const int64_t> shape,
                             DType dtype) const;
  absl::StatusOr<Tensor> NewLike(const Tensor& tensor) const {
    return New(tensor.shape(), tensor.dtype());
  }

  // Returns a new tensor with every element set to `value`.
  absl::StatusOr<Tensor> Full(absl::Span<const int64_t> shape, DType dtype,
                              double value) const;

  // Returns a contiguous copy, on `stream`, of a tensor on any device. A copy
  // that leaves a device blocks until it is done.
  absl::StatusOr<Tensor> Copy(const Tensor& tensor) const;

  // Returns `tensor` if it is contiguous, or else a contiguous copy. `tensor`
  // must be ready on `stream`.
  absl::StatusOr<Tensor> Contiguous(const Tensor& tensor) const;

  Stream stream;
  Allocator allocator;
};

// Returns whether any element of a float32 or float64 tensor is NaN. Blocks
// until the tensor's stream has produced it.
absl::StatusOr<bool> HasNan(const Tensor& tensor);

// Returns a description such as "float32[2, 3] on cuda:0".
std::string DescribeWithDevice(const Tensor& tensor);

bool SameShapeTypeAndDevice(const Tensor& a, const Tensor& b);

// Returns `visit(std::type_identity<T>())`, where T is float for a float32
// tensor and double for a float64 one.
template <typename F>
auto VisitFloatType(const Tensor& tensor, F visit) {
  if (tensor.dtype() == DType::kFloat32) {
    return visit(std::type_identity<float>());
  }
  return visit(std::type_identity<double>());
}

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_OP_CONTEXT_H_
