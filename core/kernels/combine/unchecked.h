#ifndef TANDEM_CORE_KERNELS_COMBINE_UNCHECKED_H_
#define TANDEM_CORE_KERNELS_COMBINE_UNCHECKED_H_

#include <initializer_list>

#include "absl/status/status.h"
#include "tandem/core/kernels/combine.h"

namespace tandem::kernels {

// Does what Combine does without validating the arguments, for callers that
// have already checked them against Combine's requirements. It does not call
// MarkChanged on `out` either.
absl::Status CombineUnchecked(const Tensor& out,
                              std::initializer_list<Term> terms,
                              double constant, const Stream& stream);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_COMBINE_UNCHECKED_H_
