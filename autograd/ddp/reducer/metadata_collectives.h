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
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {

// Returns `status`. If it is an error, first aborts `group` with it. An error
// that may be this rank's alone must do that, or the peers would wait.
inline absl::Status AbortGroupOnError(const c10d::ProcessGroup& group,
                                      const absl::Status& status) {
  if (!status.ok()) group.Abort(MessageOf(status));
  return status;
}

// The small collectives by which the ranks' reducers agree on counts, flags and
// orders. The numbers are in host memory; if the group works on a device, they
// are copied there and back.
//
// A copyable, thread-safe handle.
class MetadataCollectives {
 public:
  using Numbers = std::vector<int64_t>;

  static absl::StatusOr<MetadataCollectives> Create(
      const c10d::ProcessGroup& group);

  // Starts an allreduce, in place, of `numbers`, which is a tensor on the CPU.
  Future<> AllReduce(const Tensor& numbers, ReduceOp op) const;

  // Returns the elementwise reduction of all the ranks' `numbers`. Blocks.
  absl::StatusOr<Numbers> AllReduceAndWait(Numbers numbers, ReduceOp op) const;

  // Starts a broadcast, in place, of `numbers`, which is a tensor on the CPU.
  Future<> Broadcast(const Tensor& numbers, int root) const;

  // Returns rank 0's `numbers`. Every rank must pass equally many. Blocks.
  absl::StatusOr<Numbers> BroadcastFromRankZero(Numbers numbers) const;

  // Fails on all ranks unless their parameters have the same shapes and types,
  // and are divided among devices in the same way. `names` is for the error
  // message, and may be shorter than `parameters`. `roles`, unless it is empty,
  // has a description of each parameter on which the ranks must also agree.
  absl::Status CheckParametersMatch(
      absl::Span<const Tensor> parameters, absl::Span<const std::string> names,
      absl::Span<const std::string> roles = {}) const;

 private:
  MetadataCollectives(c10d::ProcessGroup group, OpContext op_context)
      : group_(std::move(group)), op_context_(std::move(op_context)) {}

  // Calls `collective` on `numbers` if the group works on the CPU. Otherwise
  // calls it on a copy on the group's device, and copies the result back.
  Future<> RunOnGroupDevice(
      const Tensor& numbers,
      absl::FunctionRef<Future<>(const Tensor&)> collective) const;

  c10d::ProcessGroup group_;

  // The group's allocator, with a stream of its own so that these collectives
  // never wait behind computation.
  OpContext op_context_;
};

// Returns the `text` that rank `root` gives. Blocks.
absl::StatusOr<std::string> BroadcastText(const c10d::ProcessGroup& group,
                                          std::string text, int root);

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_METADATA_COLLECTIVES_H_
