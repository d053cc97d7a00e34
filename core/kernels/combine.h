// Adding, scaling, filling, converting and copying tensors, on any device.

#ifndef TANDEM_CORE_KERNELS_COMBINE_H_
#define TANDEM_CORE_KERNELS_COMBINE_H_

#include <initializer_list>

#include "absl/status/status.h"
#include "tandem/core/device.h"
#include "tandem/core/tensor.h"

namespace tandem::kernels {

// A tensor and the factor by which Combine multiplies it. A Term only refers to
// its tensor, so write it in the call: `Combine(out, {{2, x}}, 0, stream)`.
struct Term {
  double scale;
  const Tensor& tensor;
};

// Sets `out` to a sum of scaled tensors, element by element, in one of three
// forms:
//
//   out = constant                    (no terms)
//   out = a * x + constant            (one term, of any floating-point type)
//   out = a * x + b * y               (two terms of the type of `out`)
//
// With two terms, `constant` must be zero. The work runs in the order of
// `stream`, which is recorded on all the tensors.
//
// The tensors are floating-point, and have one shape and any strides. They are
// on the stream's device and ready for work on the stream. A term may be `out`
// itself; any other overlap with `out` is InvalidArgument. On a GPU, strided
// tensors have at most 8 dimensions.
absl::Status Combine(const Tensor& out, std::initializer_list<Term> terms,
                     double constant, const Stream& stream);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_COMBINE_H_
