// Kernels for a reduction that is computed in stages, as by a tree of ranks.
// Between the stages it is held as partial results, whose type keeps the
// promises of kernels::Reduce:
//
//   a sum or product of half precision   float
//   an average of integers               a sum in a wider integer
//   an average of floating point         a sum, in float at least
//   anything else                        the element type
//
// The sum of a floating-point average can overflow although the average fits. A
// wide sum prevents that: it is a pair of the plain sum and a scaled-down one,
// which is used where the first is not finite. It gives the same bits as a
// plain sum that does not overflow, but is twice as large.

#ifndef TANDEM_CORE_KERNELS_CPU_PARTIAL_REDUCTION_H_
#define TANDEM_CORE_KERNELS_CPU_PARTIAL_REDUCTION_H_

#include <cstddef>

#include "absl/types/span.h"
#include "tandem/core/dtype.h"
#include "tandem/core/reduce_op.h"

namespace tandem::kernels {

// Whether a stage's inputs and its output are partial results, or elements.
struct ReductionStage {
  bool takes_partials = false;
  bool gives_partial = false;
};

// What all stages of one reduction have in common.
struct StagedReduction {
  DType dtype;
  ReduceOp op;
  int terms;  // How many elements go into each result, over all stages.
  bool has_wide_sums;
};

// Returns the size of one partial result.
size_t SizeOfPartial(DType dtype, ReduceOp op, bool wide);

// Returns whether this reduction's partial results can be wide sums.
bool MayNeedWideSums(DType dtype, ReduceOp op);

// Returns whether `elements`, whose average MayNeedWideSums, has one that is so
// large that a sum of `terms` such elements might overflow. If it returns false
// for each of `terms` arrays, their sum does not overflow in any order. NaN
// does not count as large.
bool SumMayOverflow(DType dtype, absl::Span<const std::byte> elements,
                    int terms);

// Reduces `inputs`, from the first to the last, into `output`, as one `stage`
// of `reduction`. `output` may be an input of the same type, but must not
// overlap one otherwise. A result does not depend on its position or on the
// size.
void ReduceStage(const StagedReduction& reduction, ReductionStage stage,
                 absl::Span<const void* const> inputs,
                 absl::Span<std::byte> output);

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_CPU_PARTIAL_REDUCTION_H_
