#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_REDUCER_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_REDUCER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/autograd/ddp/reducer.h"
#include "tandem/autograd/ddp/reducer/bucket_layout.h"
#include "tandem/autograd/ddp/reducer/collective_order_hash.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::ddp {

// The implementation of Reducer. bucket_reducer.cc takes gradients in and
// starts the buckets; end_of_step.cc has Finish and Join.
//
// In each step, every rank issues the same collectives in the same order:
//
//   1. The count of active ranks: a sum, to which a rank that is in Join adds 0
//      and any other adds 1. From it a rank in Join learns whether there is
//      another step, and every rank learns what to divide by.
//   2. An allreduce, or the hook, for each bucket in index order.
//   3. The summary: a maximum over each gradient's Usage and over the bytes of
//      the CollectiveOrderHash. From it all ranks learn which gradients no rank
//      produced, which were late on some rank, and whether they paired the same
//      buckets.
//   4. An allreduce for each gradient that was late on any rank.
//   5. In the first step only, a broadcast of the order in which rank 0's
//      gradients became ready. The buckets are then laid out in that order.
//
// MarkReady issues 1 and 2 as buckets become full, and Finish issues the rest.
//
// Invariants:
// - The buckets that have started are always the first few. Nothing else writes
//   such a bucket until its reduction is final, so a gradient that is added to
//   it is kept aside as late.
// - Once `failure_` is set, it stays set and the group has been aborted.
//
// Add and MarkReady may run on several threads at once; `mutex_` guards the
// layout and the state of the step. Hooks and the allocation of buckets and
// late gradients may run user code, so they happen outside the lock. No call
// overlaps Finish or Join, which wait for their collectives without the lock.
class BucketReducer final : public Reducer {
 public:
  // Implements Reducer::Create.
  static absl::StatusOr<std::unique_ptr<BucketReducer>> Create(
      const c10d::ProcessGroup& group, absl::Span<const Tensor> parameters,
      const ReducerOptions& options);

  BucketReducer(c10d::ProcessGroup group, MetadataCollectives metadata,
                std::vector<GradientSpec> specs, size_t bucket_bytes,
                Allocator bucket_allocator, CommunicationHook hook);

  // Allocates the buffers, and buckets that go from the last gradient to the
  // first. Call it once, before anything else.
  absl::Status Prepare();

  Tensor view(size_t index) const override;
  std::optional<Tensor> gradient(size_t index) const override;
  void Clear(size_t index) override;
  absl::Status Add(size_t index, const Tensor& gradient) override;
  using Reducer::MarkReady;
  absl::Status MarkReady(size_t index, const Stream& stream) override;
  absl::Status Finish() override;
  absl::StatusOr<std::optional<int>> Join() override;
  void Abort(const absl::Status& cause) override;
  std::vector<std::vector<size_t>> buckets() const override;

  // Does what Add does for a gradient on the CPU that is still to be computed,
  // and so saves its memory and its copy. `write(view, accumulate)` sets the
  // view to the gradient, or with `accumulate`, adds that to it.
  //
  // Returns false, and calls nothing, if the bucket has started.
  absl::StatusOr<bool> TryAddInPlace(
      size_t index, absl::FunctionRef<absl::Status(const Tensor&, bool)> write);

 private:
  // What this rank did with a gradient in the current step: nothing, gave it a
  // value in time, or added to it after its bucket had started. The summary
  // combines the ranks' values with max, so their order matters.
  enum Usage : uint8_t { kUnused, kUsed, kLate };

  struct GradientState {
    // Whether the view holds a gradient, from this step or an earlier one.
    bool has_value = false;
    bool is_ready = false;  // Whether it has been marked ready in this step.
    Usage usage = kUnused;
    std::optional<Tensor> late;  // The sum of the late additions.
  };

  // The progress of one step.
  struct Step {
    // How many gradients of each bucket are ready.
    std::vector<size_t> num_ready;

    // The gradients in the order in which they became ready. It is recorded
    // only in the first step.
    std::vector<int64_t> ready_order;

    // The count of active ranks, once it has been issued.
    std::optional<Future<>> rank_count;

    // The reductions of the buckets that have started.
    std::vector<Future<>> reductions;
  };

  // Sets target = target_scale * target + scale * source, on the stream of
  // `target`. If `target_scale` is 0, the old elements of `target` are ignored,
  // even NaNs.
  static absl::Status ScaleAndAdd(const Tensor& target, double target_scale,
                                  const Tensor& source, double scale = 1);

  // Calls `hook`. The future is final once the bucket holds the hook's result.
  static Future<> RunHook(const CommunicationHook& hook,
                          const c10d::ProcessGroup& group,
                          const Bucket& bucket);

  // Fails unless there is a gradient with that index.
  absl::Status CheckIndex(size_t index) const;

  // Returns `status`. If it is an error, first aborts the group so that the
  // peers stop waiting, fails this reducer permanently and drops the gradients.
  absl::Status AbortOnError(const absl::Status& status);

  // Returns a gradient's view, with its stream ordered after the parameter's
  // stream, on which an optimizer may still be reading the view.
  const Tensor& ViewToWrite(size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Adds `gradient` to its view or, if its bucket has started, to the sum of
  // its late additions.
  absl::Status Accumulate(size_t index, const Tensor& gradient);

  // Counts a gradient as ready in its bucket. Starts no reduction.
  void SetReady(size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Starts the next buckets in index order, up to the first that has a gradient
  // which is not ready.
  void StartFullBuckets();

  // Makes `new_view` the view of a gradient, and copies any value over.
  absl::Status MoveGradient(size_t index, const Tensor& new_view);

  // Replaces the buckets with ones that are filled in `order`, and copies the
  // gradients over. Does nothing if that is the present order. Call it only
  // between steps.
  absl::Status LayOutBuckets(std::vector<int64_t> order);

  // Issues the count of active ranks, unless this step has already done so.
  void StartCountingActiveRanks(bool is_active)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Waits for the count, and returns the number of ranks that are not in Join.
  absl::StatusOr<uint32_t> AwaitActiveRankCount(
      const Future<>& rank_count) const;

  // Marks every remaining gradient ready, and zeroes those that this step has
  // not touched. Writes each gradient's Usage into `summary_buffer_`.
  absl::Status MarkTheRestReady();

  // Returns the current step and moves the gradients' states into `states`,
  // leaving fresh ones in their place.
  Step TakeStep(std::vector<GradientState>& states);

  // Returns the part of `summary_buffer_` that holds the order hash.
  uint8_t* order_hash_bytes() const;

  // Adds the order hash to `summary_buffer_`, and issues the summary.
  Future<> StartSummary();

  // Does the work of Finish: issues what is left of the step's collectives, and
  // waits for all of them. The caller aborts the group on an error.
  absl::Status FinishStep();

  // Averages the ranks' late additions to one gradient, and adds the average to
  // its view. A rank with none passes nullopt, and contributes zeros.
  absl::Status ReduceLate(size_t index, std::optional<Tensor> late);

  // Gives a value to each gradient that some rank produced, and multiplies the
  // buckets by `scale`.
  absl::Status PublishAverages(double scale);

  // Does the work of Join: runs steps with no gradients for as long as any rank
  // is active, and then agrees on the rank to return.
  absl::StatusOr<std::optional<int>> ShadowStepsUntilAllJoin();

  const c10d::ProcessGroup group_;
  const MetadataCollectives metadata_;
  const std::vector<GradientSpec> specs_;
  const size_t bucket_bytes_;
  const Allocator bucket_allocator_;

  // `hook_` and `order_hash_` are shared with the callbacks that start hooks,
  // which may outlive the reducer. `hook_` is null if there is no hook.
  const std::shared_ptr<const CommunicationHook> hook_;
  const std::shared_ptr<CollectiveOrderHash> order_hash_;

  // The two uint32 of the count: the active ranks, and a check value.
  Tensor count_buffer_;

  // The bytes of the summary: each gradient's Usage, and then the order hash.
  Tensor summary_buffer_;

  // Whether the first step has ended, so that the order of the buckets is
  // fixed.
  bool is_reordered_ = false;

  mutable Mutex mutex_;
  BucketLayout layout_ ABSL_GUARDED_BY(mutex_);
  // The order of gradients for which `layout_` was made.
  std::vector<int64_t> order_ ABSL_GUARDED_BY(mutex_);
  std::vector<GradientState> gradients_ ABSL_GUARDED_BY(mutex_);
  Step step_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);  // The first error.
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_REDUCER_H_
