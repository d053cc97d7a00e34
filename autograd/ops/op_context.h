// Where arithmetic on tensors happens, and how tensors get there.

#ifndef TANDEM_AUTOGRAD_OPS_OP_CONTEXT_H_
#define TANDEM_AUTOGRAD_OPS_OP_CONTEXT_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// A stream to work on, and memory of its device for the results.
//
// Throughout autograd a tensor is ready on the stream of its own storage. Work
// on any other stream calls Use first.
struct OpContext {
  static OpContext Of(const Tensor& tensor) {
    return {tensor.storage().stream(), tensor.storage().allocator()};
  }

  // Orders the stream after `tensor`, and keeps that until it has passed. The
  // CPU's stream blocks.
  void Use(const Tensor& tensor) const;

  absl::StatusOr<Tensor> New(absl::Span<const int64_t> shape,
                             DType dtype) const;
  absl::StatusOr<Tensor> NewLike(const Tensor& tensor) const {
    return New(tensor.shape(), tensor.dtype());
  }
  absl::StatusOr<Tensor> Full(absl::Span<const int64_t> shape, DType dtype,
                              double value) const;

  // A contiguous copy here of a tensor on any device. Leaving a device blocks.
  absl::StatusOr<Tensor> Copy(const Tensor& tensor) const;

  // `tensor`, which is ready here, or a copy if it is not contiguous.
  absl::StatusOr<Tensor> Contiguous(const Tensor& tensor) const;

  Stream stream;
  Allocator allocator;
};

// It waits for the tensor's stream.
absl::StatusOr<bool> HasNan(const Tensor& tensor);

// As "float32[2, 3] on cuda:0".
std::string DescribeWithDevice(const Tensor& tensor);

// Whether two tensors have the same shape, type and device.
bool AreAlike(const Tensor& a, const Tensor& b);

// Calls `visit(std::type_identity<T>())` for a float32 or float64 tensor.
template <typename F>
auto VisitReal(const Tensor& tensor, F visit) {
  if (tensor.dtype() == DType::kFloat32) {
    return visit(std::type_identity<float>());
  }
  return visit(std::type_identity<double>());
}

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_OP_CONTEXT_H_
