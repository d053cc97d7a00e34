#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/process_group.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::ddp {

struct ReducerOptions {
  // A bucket is closed once it has this many bytes. Smaller buckets start
  // sooner; larger ones need fewer collectives.
  size_t bucket_bytes = size_t{4} << 20;
};

// Averages gradients over the ranks of a group while they are still being
// computed. It does not care what computes them.
//
// Gradients are views of a few large buckets in the group's memory, where they
// are reduced in place. Buckets are filled from the last parameter to the
// first, which is how a backward pass tends to go, and are started strictly in
// order, so that ranks which finish gradients in different orders still agree.
//
// A step is: write each gradient(i) and call MarkReady(i); then call Finish. In
// between, the caller issues nothing else on the group.
//
// Move-only and thread-compatible.
class Reducer {
 public:
  // A collective call. Only the shapes and types of `parameters` matter; ranks
  // that differ in them all get FailedPrecondition. Rank 0's options hold.
  static absl::StatusOr<Reducer> Create(c10d::ProcessGroup group,
                                        absl::Span<const Tensor> parameters,
                                        const ReducerOptions& options = {});

  Reducer(Reducer&&) = default;
  Reducer& operator=(Reducer&&) = default;

  const c10d::ProcessGroup& group() const { return group_; }
  size_t num_gradients() const { return gradients_.size(); }
  size_t num_buckets() const { return buckets_.size(); }

  // Requires index < num_gradients().
  const Tensor& gradient(size_t index) const { return gradients_[index].view; }
  bool is_ready(size_t index) const { return gradients_[index].ready; }

  // Says that a gradient is written. It is not to be touched until Finish.
  absl::Status MarkReady(size_t index);

  // Waits until every gradient holds its average, and starts a new step. If one
  // was never marked, this is Abort.
  absl::Status Finish();

  // Gives up this step. The peers would wait for it, or pair it with the next,
  // so this fails the group.
  void Abort(const absl::Status& cause);

 private:
  struct Slot {
    Tensor view;
    size_t bucket = 0;
    bool ready = false;
  };

  struct Bucket {
    Tensor values;
    size_t size = 0;  // In gradients.
    size_t ready = 0;
  };

  explicit Reducer(c10d::ProcessGroup group) : group_(std::move(group)) {}

  absl::Status AddBucket(absl::Span<const Tensor> parameters, size_t begin,
                         size_t end);
  absl::Status EndStep();

  c10d::ProcessGroup group_;
  std::vector<Slot> gradients_;
  std::vector<Bucket> buckets_;
  std::vector<Future<>> started_;  // For the first buckets.
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_H_
