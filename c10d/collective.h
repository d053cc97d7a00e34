#ifndef TANDEM_C10D_COLLECTIVE_H_
#define TANDEM_C10D_COLLECTIVE_H_

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/c10d/signature.h"  // IWYU pragma: export
#include "tandem/core/tensor.h"

namespace tandem::c10d {

// The arguments of any collective, for ProcessGroup::Issue. This general form
// suits a framework or a binding to another language. Beyond what the named
// methods offer, it takes lists of tensors and a timeout for the one call.
//
// It only points to its lists, which need to last until Issue returns.
struct Collective {
  // The method of ProcessGroup that the call stands for. OpKind::kRefused takes
  // the place of a collective that the caller has refused for its own reasons,
  // so that ranks which did issue it get an error.
  OpKind kind = OpKind::kBarrier;

  // What the collective reads and writes. Each list stands for the elements of
  // its tensors, end to end. A broadcast, allreduce or reduce works in place on
  // `output`, and ignores `input`. A barrier ignores both.
  absl::Span<const Tensor> input;
  absl::Span<const Tensor> output;

  // The number of elements in each rank's part of `input` and of `output`, for
  // the lists that the collective divides among the ranks. If they are empty,
  // the parts are equal. An all-to-all takes both or neither.
  absl::Span<const int64_t> input_counts;
  absl::Span<const int64_t> output_counts;

  // Each is ignored by the kinds that have no such argument.
  int root = 0;
  ReduceOp op = ReduceOp::kSum;

  // If set, replaces the group's timeout for this call.
  std::optional<absl::Duration> timeout;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_COLLECTIVE_H_
