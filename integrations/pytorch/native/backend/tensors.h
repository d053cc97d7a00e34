// Describes PyTorch's tensors and reductions in the terms of the C ABI. Each
// function throws for what Tandem cannot take.

#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_TENSORS_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_TENSORS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "tandem/tandem.h"

namespace tandem::pytorch {

// Returns a view of `tensor`, which is valid for as long as that keeps its
// shape. The tensor must not be complex. If Tandem lacks its element type, the
// view has unsigned integers of the same size, which serve for copies only.
tandem_tensor ToView(const at::Tensor& tensor);

// Returns a view of the real and imaginary parts of the complex `tensor`.
at::Tensor AsReal(const at::Tensor& tensor);

// Returns how many elements Tandem sees in `tensor`: two for a complex number.
int64_t CountOf(const at::Tensor& tensor);

// Returns CountOf for each of `tensors`.
std::vector<int64_t> CountsOf(c10::ArrayRef<at::Tensor> tensors);

// Returns the reduction for `op` on tensors of `type`. PREMUL_SUM is a sum, of
// the tensors that Premultiplied returns.
tandem_reduce_op ToReduceOp(const c10d::ReduceOp& op, at::ScalarType type);

// Returns `tensor`, or if `op` is PREMUL_SUM, its product with the factor. With
// `in_place`, the product replaces the tensor's elements.
at::Tensor Premultiplied(const at::Tensor& tensor, const c10d::ReduceOp& op,
                         bool in_place);

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_TENSORS_H_
