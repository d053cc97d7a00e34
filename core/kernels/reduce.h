#ifndef TANDEM_CORE_KERNELS_REDUCE_H_
#define TANDEM_CORE_KERNELS_REDUCE_H_

#include <cstddef>

#include "absl/types/span.h"
#include "tandem/core/dtype.h"
#include "tandem/core/reduce_op.h"

namespace tandem::kernels {

// Reduces the arrays `inputs`, each of `count` elements of host memory, element
// by element from the first array to the last. Stores the result to each of
// `outputs`. An output may be one of the inputs, but must not overlap one
// otherwise. Half-precision types accumulate in float32.
//
// An element's result does not depend on its position, on `count` or on the
// instruction set, which is chosen at run time.
//
// Requires IsDefinedFor(op, dtype) and at least one input.
void Reduce(DType dtype, ReduceOp op, absl::Span<const void* const> inputs,
            absl::Span<void* const> outputs, size_t count);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_REDUCE_H_
