// Adding, scaling, filling, converting and copying tensors, on any device.

#ifndef TANDEM_CORE_KERNELS_COMBINE_H_
#define TANDEM_CORE_KERNELS_COMBINE_H_

#include <initializer_list>

#include "absl/status/status.h"
#include "tandem/core/device.h"
#include "tandem/core/tensor.h"

namespace tandem::kernels {

// It refers to the tensor, so make it in the call.
struct Term {
  double scale;
  const Tensor& tensor;
};

// Sets `out` to the sum of up to two terms, or to that of up to one and a
// constant, in the order of `stream`, which is recorded on all.
//
// The tensors are floating-point, of one shape and any strides. They are on the
// stream's device and ready for work on it. A term may be `out` itself, but may
// not overlap it otherwise. Two terms have the type of `out`. On a GPU, strided
// tensors have at most 8 dimensions.
absl::Status Combine(const Tensor& out, std::initializer_list<Term> terms,
                     double constant, const Stream& stream);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_COMBINE_H_
