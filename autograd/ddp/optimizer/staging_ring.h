#ifndef TANDEM_AUTOGRAD_DDP_OPTIMIZER_STAGING_RING_H_
#define TANDEM_AUTOGRAD_DDP_OPTIMIZER_STAGING_RING_H_

#include <cstddef>
#include <deque>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::ddp {

// A fixed block of memory that holds the inputs of collectives while they run.
// It hands the block out in a circle, and waits for the oldest collectives when
// it needs their room. So a rank can run ahead of its peers by the size of the
// block, and takes no new memory however the timing falls.
//
// Thread-compatible.
class StagingRing {
 public:
  // A collective that has been issued on a buffer.
  struct Use {
    Future<> done;
    // If set, is called once `done` has succeeded, before the buffer is reused.
    absl::AnyInvocable<absl::Status()> finish;
  };

  explicit StagingRing(Storage block) : block_(std::move(block)) {}

  // Calls `issue` with a contiguous buffer, which must fit in the block.
  // Returns its error, or that of an earlier collective.
  absl::Status Stage(
      absl::Span<const int64_t> shape, DType dtype,
      absl::FunctionRef<absl::StatusOr<Use>(const Tensor& buffer)> issue);

  // Waits for all the collectives, and finishes them.
  absl::Status Drain();

 private:
  // The bytes [begin, end) of the block, and what uses them.
  struct Buffer {
    size_t begin;
    size_t end;
    Use use;
  };

  absl::Status FinishOldest();

  const Storage block_;
  std::deque<Buffer> in_use_;  // The oldest first.
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_OPTIMIZER_STAGING_RING_H_
