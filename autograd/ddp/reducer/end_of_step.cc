// The part of BucketReducer (bucket_reducer.h) in which the ranks agree on a
// step: the count of active ranks, the summary, late gradients, Finish and
// Join.

#include <utility>

#include "tandem/autograd/ddp/reducer/bucket_reducer.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// An arbitrary number that each rank contributes to the count of active ranks.
// A user's own allreduce of two uint32 would pass the group's signature check
// in place of the count, but would not add up to this times the number of
// ranks.
constexpr uint32_t kCountMagic = 0x7A4DE3;

}  // namespace

absl::Status BucketReducer::Finish() { return AbortOnError(FinishStep()); }

absl::StatusOr<std::optional<int>> BucketReducer::Join() {
  absl::StatusOr<std::optional<int>> source = ShadowStepsUntilAllJoin();
  TANDEM_RETURN_IF_ERROR(AbortOnError(source.status()));
  return source;
}

void BucketReducer::StartCountingActiveRanks(bool is_active) {
  if (step_.rank_count) return;
  count_buffer_.data<uint32_t>()[0] = is_active ? 1 : 0;
  count_buffer_.data<uint32_t>()[1] = kCountMagic;
  step_.rank_count = metadata_.AllReduce(count_buffer_, ReduceOp::kSum);
}

absl::StatusOr<uint32_t> BucketReducer::AwaitActiveRankCount(
    const Future<>& rank_count) const {
  const absl::Status status = rank_count.Wait();
  // Of the failed preconditions, only a disagreement blames ranks.
  if (absl::IsUnavailable(status) || (absl::IsFailedPrecondition(status) &&
                                      !c10d::RanksAtFault(status).empty())) {
    return Annotate(
        status, "a rank is gone, or ran out of inputs and did not call Join");
  }
  TANDEM_RETURN_IF_ERROR(status);
  if (count_buffer_.data<uint32_t>()[1] != kCountMagic * group_.size()) {
    return FailedPrecondition(
        "some rank has issued a collective of its own instead");
  }
  return count_buffer_.data<uint32_t>()[0];
}

absl::Status BucketReducer::MarkTheRestReady() {
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(failure_);
  StartCountingActiveRanks(/*is_active=*/true);
  for (const int64_t index : order_) {
    const GradientState& state = gradients_[index];
    summary_buffer_.data<uint8_t>()[index] = state.usage;
    if (state.is_ready) continue;
    if (state.usage == kUnused) {
      const Tensor& target = ViewToWrite(index);
      TANDEM_RETURN_IF_ERROR(
          kernels::CombineUnchecked(target, {}, 0, target.storage().stream()));
    }
    SetReady(index);
  }
  return absl::OkStatus();
}

BucketReducer::Step BucketReducer::TakeStep(
    std::vector<GradientState>& states) {
  const MutexLock lock(mutex_);
  states = std::exchange(gradients_, std::vector<GradientState>(specs_.size()));
  return std::exchange(step_, {std::vector<size_t>(layout_.buckets.size())});
}

uint8_t* BucketReducer::order_hash_bytes() const {
  return summary_buffer_.data<uint8_t>() + specs_.size();
}

Future<> BucketReducer::StartSummary() {
  order_hash_->Write(order_hash_bytes());
  return metadata_.AllReduce(summary_buffer_, ReduceOp::kMax);
}

absl::Status BucketReducer::FinishStep() {
  TANDEM_RETURN_IF_ERROR(MarkTheRestReady());
  StartFullBuckets();
  std::vector<GradientState> states;
  Step step = TakeStep(states);
  // Without a hook, every bucket's collective has been issued, and the summary
  // can follow at once. A hook may issue more until its future is final.
  Future<> summary;
  if (hook_ == nullptr) summary = StartSummary();
  TANDEM_ASSIGN_OR_RETURN(const uint32_t active,
                          AwaitActiveRankCount(*step.rank_count));
  for (const Future<>& reduction : step.reductions) {
    TANDEM_RETURN_IF_ERROR(reduction.Wait());
  }
  if (hook_ != nullptr) summary = StartSummary();
  TANDEM_RETURN_IF_ERROR(summary.Wait());
  TANDEM_RETURN_IF_ERROR(CollectiveOrderHash::CheckAgreed(order_hash_bytes()));

  // The summary is the same on every rank, so all reduce the same late
  // gradients.
  for (size_t index = 0; index < states.size(); ++index) {
    if (summary_buffer_.data<uint8_t>()[index] != kLate) continue;
    TANDEM_RETURN_IF_ERROR(ReduceLate(index, states[index].late));
  }
  // The averages so far are over all ranks, including those in Join, which gave
  // zeros. Rescale them to be over the active ranks.
  TANDEM_RETURN_IF_ERROR(
      PublishAverages(static_cast<double>(group_.size()) / active));
  if (std::exchange(is_reordered_, true)) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(step.ready_order, metadata_.BroadcastFromRankZero(
                                                std::move(step.ready_order)));
  TANDEM_RETURN_IF_ERROR(LayOutBuckets(std::move(step.ready_order)));
  group_.TrimMemory();  // For small buckets: see AllocateBucket.
  return absl::OkStatus();
}

absl::Status BucketReducer::ReduceLate(size_t index,
                                       std::optional<Tensor> late) {
  if (!late) {
    const GradientSpec& spec = specs_[index];
    TANDEM_ASSIGN_OR_RETURN(late,
                            spec.op_context.Full(spec.shape, spec.dtype, 0));
  }
  TANDEM_RETURN_IF_ERROR(group_.AllReduce(*late, ReduceOp::kAverage).Wait());
  return ScaleAndAdd(view(index), 1, *late);
}

absl::Status BucketReducer::PublishAverages(double scale) {
  const MutexLock lock(mutex_);
  for (size_t index = 0; index < gradients_.size(); ++index) {
    gradients_[index].has_value =
        summary_buffer_.data<uint8_t>()[index] != kUnused;
  }
  for (const Tensor& bucket : layout_.buckets) {
    if (scale != 1) {
      TANDEM_RETURN_IF_ERROR(ScaleAndAdd(bucket, 0, bucket, scale));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<int>> BucketReducer::ShadowStepsUntilAllJoin() {
  int64_t shadowed_steps = 0;
  for (std::vector<GradientState> dropped; true; ++shadowed_steps) {
    Future<> rank_count;
    if (TakeStep(dropped).rank_count) {
      return FailedPrecondition("Join was called in the middle of a step");
    }
    {
      const MutexLock lock(mutex_);
      TANDEM_RETURN_IF_ERROR(failure_);
      StartCountingActiveRanks(/*is_active=*/false);
      rank_count = *step_.rank_count;
    }
    TANDEM_ASSIGN_OR_RETURN(const uint32_t active,
                            AwaitActiveRankCount(rank_count));
    if (active > 0) {
      TANDEM_RETURN_IF_ERROR(FinishStep());
    } else {
      TakeStep(dropped);
      break;
    }
  }
  // The ranks that shadowed no step made the most. One maximum finds both
  // whether any rank shadowed a step and, by negation, the lowest that did not.
  TANDEM_ASSIGN_OR_RETURN(
      const MetadataCollectives::Numbers maxima,
      metadata_.AllReduceAndWait(
          {shadowed_steps,
           -(shadowed_steps == 0 ? group_.rank() : group_.size())},
          ReduceOp::kMax));
  if (maxima[0] == 0) return std::nullopt;
  return static_cast<int>(-maxima[1]);
}

}  // namespace tandem::autograd::ddp
