// Kernels for an average that is computed in stages, and held as a sum in the
// elements' own type between them. `dtype` must not be bool.

#ifndef TANDEM_CORE_KERNELS_CPU_PARTIAL_SUMS_H_
#define TANDEM_CORE_KERNELS_CPU_PARTIAL_SUMS_H_

#include <cstddef>

#include "absl/types/span.h"
#include "tandem/core/dtype.h"

namespace tandem::kernels {

// Returns whether `elements` has one that is so large that a sum of `terms`
// such elements might overflow. If it returns false for each of `terms` arrays,
// their sum does not overflow in any order. NaN does not count as large.
bool SumMayOverflow(DType dtype, absl::Span<const std::byte> elements,
                    int terms);

// Turns each of `sums`, which is a sum of `terms` elements, into their average.
void DivideSums(DType dtype, absl::Span<std::byte> sums, int terms);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_CPU_PARTIAL_SUMS_H_
