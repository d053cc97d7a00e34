#include "tandem/autograd/graph/padding.h"

#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd::internal {

absl::StatusOr<Tensor> Padding::Pad(const OpContext& op_context,
                                    const Tensor& part) const {
  Dims shape(part.shape().begin(), part.shape().end());
  shape[dim] = extent;
  TANDEM_ASSIGN_OR_RETURN(Tensor whole,
                          op_context.Full(shape, part.dtype(), 0));
  TANDEM_ASSIGN_OR_RETURN(const Tensor place,
                          whole.Slice(dim, begin, begin + part.shape()[dim]));
  TANDEM_RETURN_IF_ERROR(
      kernels::CombineUnchecked(place, {{1, part}}, 0, op_context.stream));
  return whole;
}

absl::Status Padding::AddTo(const Tensor& whole, const Tensor& part) const {
  TANDEM_ASSIGN_OR_RETURN(const Tensor place,
                          whole.Slice(dim, begin, begin + part.shape()[dim]));
  return kernels::CombineUnchecked(place, {{1, place}, {1, part}}, 0, Stream());
}

}  // namespace tandem::autograd::internal
