#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_METADATA_COLLECTIVES_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_METADATA_COLLECTIVES_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/c10d/process_group.h"

namespace tandem::autograd::ddp {

// The small collectives by which reducers agree, on numbers in host memory.
//
// A copyable, thread-safe handle.
class MetadataCollectives {
 public:
  using Numbers = std::vector<int64_t>;

  static absl::StatusOr<MetadataCollectives> Create(
      const c10d::ProcessGroup& group);

  // `numbers` is on the CPU, wherever the group works.
  Future<> AllReduce(const Tensor& numbers, ReduceOp op) const;

  // These wait.
  absl::StatusOr<Numbers> Reduced(Numbers numbers, ReduceOp op) const;
  absl::StatusOr<Numbers> OfRankZero(Numbers numbers) const;

  // Fails on all ranks unless their parameters have the same shapes and types,
  // and share devices in the same way. `names` may be shorter.
  absl::Status CheckAlike(absl::Span<const Tensor> parameters,
                          absl::Span<const std::string> names) const;

 private:
  MetadataCollectives(c10d::ProcessGroup group, OpContext op_context)
      : group_(std::move(group)), op_context_(std::move(op_context)) {}

  Future<> Run(const Tensor& numbers,
               absl::FunctionRef<Future<>(const Tensor&)> collective) const;

  c10d::ProcessGroup group_;
  OpContext
      op_context_;  // On a stream of its own, which computation never holds up.
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_METADATA_COLLECTIVES_H_
