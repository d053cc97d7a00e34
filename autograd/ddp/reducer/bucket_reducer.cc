// The part of BucketReducer that works while gradients are being computed: it
// lays out the buckets, takes gradients in, and starts the buckets' reductions.
// end_of_step.cc has Finish and Join.

#include "tandem/autograd/ddp/reducer/bucket_reducer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/overlap.h"

namespace tandem::autograd::ddp {
namespace {

// Returns `source`, or a copy of it if writing an element of `target` could
// change another element of `source` before that has been read.
absl::StatusOr<Tensor> CopyIfOverlapping(const Tensor& source,
                                         const Tensor& target) {
  const Overlap overlap = OverlapOf(source, target).value_or(Overlap::kPartial);
  if (overlap != Overlap::kPartial) return source;
  return OpContext::Of(target).Copy(source);
}

}  // namespace

using c10d::ProcessGroup;

BucketReducer::BucketReducer(ProcessGroup group, MetadataCollectives metadata,
                             std::vector<GradientSpec> specs,
                             size_t bucket_bytes, Allocator bucket_allocator,
                             CommunicationHook hook)
    : group_(std::move(group)),
      metadata_(std::move(metadata)),
      specs_(std::move(specs)),
      bucket_bytes_(bucket_bytes),
      bucket_allocator_(std::move(bucket_allocator)),
      hook_(hook ? std::make_shared<CommunicationHook>(std::move(hook))
                 : nullptr),
      order_hash_(std::make_shared<CollectiveOrderHash>(group_)),
      layout_{.views = std::vector<Tensor>(specs_.size())},
      gradients_(specs_.size()) {}

absl::Status BucketReducer::Prepare() {
  TANDEM_ASSIGN_OR_RETURN(count_buffer_, Tensor::Empty({2}, DType::kUInt32));
  TANDEM_ASSIGN_OR_RETURN(
      summary_buffer_,
      Tensor::Empty({std::ssize(specs_) + CollectiveOrderHash::kBytes},
                    DType::kUInt8));
  std::vector<int64_t> order(specs_.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return LayOutBuckets(std::move(order));
}

Tensor BucketReducer::view(size_t index) const {
  const MutexLock lock(mutex_);
  return index < gradients_.size() ? layout_.views[index] : Tensor();
}

std::optional<Tensor> BucketReducer::gradient(size_t index) const {
  const MutexLock lock(mutex_);
  if (index >= gradients_.size() || !gradients_[index].has_value) {
    return std::nullopt;
  }
  return layout_.views[index];
}

void BucketReducer::Clear(size_t index) {
  const MutexLock lock(mutex_);
  if (index >= gradients_.size() || gradients_[index].is_ready) return;
  gradients_[index] = {};
}

absl::Status BucketReducer::Add(size_t index, const Tensor& gradient) {
  TANDEM_RETURN_IF_ERROR(CheckIndex(index));
  const Tensor target = view(index);
  if (!SameShapeTypeAndDevice(gradient, target)) {
    return InvalidArgument("gradient %d is %s, not %s", index,
                           DescribeWithDevice(target),
                           DescribeWithDevice(gradient));
  }
  {
    const MutexLock lock(mutex_);
    const std::optional<size_t> bucket = layout_.BucketHolding(gradient);
    if (bucket && *bucket < step_.reductions.size()) {
      return InvalidArgument(
          "what is added to gradient %d lies in bucket %d, which is being "
          "averaged",
          index, *bucket);
    }
  }
  const absl::StatusOr<Tensor> source = CopyIfOverlapping(gradient, target);
  return AbortOnError(source.ok() ? Accumulate(index, *source)
                                  : source.status());
}

absl::StatusOr<bool> BucketReducer::TryAddInPlace(
    size_t index, absl::FunctionRef<absl::Status(const Tensor&, bool)> write) {
  absl::Status written;
  {
    const MutexLock lock(mutex_);
    TANDEM_RETURN_IF_ERROR(failure_);
    if (layout_.bucket_of[index] < step_.reductions.size()) return false;
    GradientState& state = gradients_[index];
    state.usage = kUsed;
    written = write(layout_.views[index], std::exchange(state.has_value, true));
    layout_.views[index].MarkChanged();
  }
  TANDEM_RETURN_IF_ERROR(AbortOnError(written));
  return true;
}

absl::Status BucketReducer::MarkReady(size_t index, const Stream& stream) {
  TANDEM_RETURN_IF_ERROR(CheckIndex(index));
  const Tensor target = view(index);
  if (const Stream view_stream = target.storage().stream();
      stream != view_stream) {
    tandem::internal::OrderStreams(stream, view_stream);
    target.RecordStream(stream);
  }
  {
    const MutexLock lock(mutex_);
    TANDEM_RETURN_IF_ERROR(failure_);
    GradientState& state = gradients_[index];
    if (state.is_ready) {
      return FailedPrecondition(
          "gradient %d was marked ready twice in one step", index);
    }
    state.has_value = true;
    state.usage = kUsed;
    SetReady(index);
  }
  StartFullBuckets();
  return absl::OkStatus();
}

void BucketReducer::Abort(const absl::Status& cause) {
  AbortOnError(cause.ok() ? Cancelled("the step was given up") : cause)
      .IgnoreError();
}

std::vector<std::vector<size_t>> BucketReducer::buckets() const {
  const MutexLock lock(mutex_);
  std::vector<std::vector<size_t>> members(layout_.buckets.size());
  for (const int64_t index : order_) {
    members[layout_.bucket_of[index]].push_back(index);
  }
  return members;
}

absl::Status BucketReducer::ScaleAndAdd(const Tensor& target,
                                        double target_scale,
                                        const Tensor& source, double scale) {
  const Stream stream = target.storage().stream();
  OpContext{stream}.WaitAndRecordUse(source);
  target.MarkChanged();
  if (target_scale == 0) {
    return kernels::CombineUnchecked(target, {{scale, source}}, 0, stream);
  }
  return kernels::CombineUnchecked(
      target, {{target_scale, target}, {scale, source}}, 0, stream);
}

Future<> BucketReducer::RunHook(const CommunicationHook& hook,
                                const ProcessGroup& group,
                                const Bucket& bucket) {
  return hook(group, bucket)
      .Then([values = bucket.values](const Tensor& average) {
        if (!SameShapeTypeAndDevice(average, values)) {
          return InvalidArgument("the communication hook gave %s for %s",
                                 DescribeWithDevice(average),
                                 DescribeWithDevice(values));
        }
        TANDEM_ASSIGN_OR_RETURN(const Tensor source,
                                CopyIfOverlapping(average, values));
        return source.data() == values.data() ? absl::OkStatus()
                                              : ScaleAndAdd(values, 0, source);
      });
}

absl::Status BucketReducer::CheckIndex(size_t index) const {
  if (index < specs_.size()) return absl::OkStatus();
  return InvalidArgument("there is no gradient %d among %d", index,
                         specs_.size());
}

absl::Status BucketReducer::AbortOnError(const absl::Status& status) {
  if (status.ok()) return status;
  group_.Abort(MessageOf(status));
  const MutexLock lock(mutex_);
  failure_.Update(status);
  for (GradientState& state : gradients_) state.has_value = false;
  return status;
}

const Tensor& BucketReducer::ViewToWrite(size_t index) {
  const Tensor& target = layout_.views[index];
  const Stream& parameter_stream = specs_[index].op_context.stream;
  if (const Stream view_stream = target.storage().stream();
      parameter_stream != view_stream) {
    tandem::internal::OrderStreams(parameter_stream, view_stream);
  }
  return target;
}

absl::Status BucketReducer::Accumulate(size_t index, const Tensor& gradient) {
  std::optional<Tensor> copy;
  // Allocating may run the user's callbacks, so the first late addition is
  // copied outside the lock. The state may change meanwhile, hence the loop.
  while (true) {
    {
      const MutexLock lock(mutex_);
      TANDEM_RETURN_IF_ERROR(failure_);
      GradientState& state = gradients_[index];
      if (layout_.bucket_of[index] >= step_.reductions.size()) {
        state.usage = kUsed;
        return ScaleAndAdd(ViewToWrite(index),
                           std::exchange(state.has_value, true) ? 1 : 0,
                           gradient);
      }
      state.usage = kLate;
      if (state.late) return ScaleAndAdd(*state.late, 1, gradient);
      state.late = copy;
      if (copy) return absl::OkStatus();
    }
    TANDEM_ASSIGN_OR_RETURN(copy, specs_[index].op_context.Copy(gradient));
  }
}

void BucketReducer::SetReady(size_t index) {
  gradients_[index].is_ready = true;
  ++step_.num_ready[layout_.bucket_of[index]];
  if (!is_reordered_) step_.ready_order.push_back(index);
}

void BucketReducer::StartFullBuckets() {
  // Hooks are user code, so they wait for this promise, which is set once the
  // lock has been released.
  Promise<> unlocked;
  {
    const MutexLock lock(mutex_);
    std::vector<Future<>>& started = step_.reductions;
    for (size_t next = started.size();
         next < layout_.buckets.size() &&
         step_.num_ready[next] == layout_.num_gradients[next];
         ++next) {
      StartCountingActiveRanks(/*is_active=*/true);
      const Bucket bucket = {next, layout_.buckets[next]};
      if (hook_ == nullptr) {
        order_hash_->RecordNextCollective();
        started.push_back(group_.AllReduce(bucket.values, ReduceOp::kAverage));
        continue;
      }
      // A hook also waits for the previous bucket's, so that the collectives
      // that they issue have the same order on every rank.
      const Future<> may_start =
          JoinAll({unlocked.future(), next > 0 ? started.back() : Future<>()});
      started.push_back(may_start.Then(
          [hook = hook_, order_hash = order_hash_, group = group_, bucket] {
            order_hash->RecordNextCollective();
            return RunHook(*hook, group, bucket);
          }));
    }
  }
  unlocked.Set();
}

absl::Status BucketReducer::MoveGradient(size_t index, const Tensor& new_view) {
  // Declared before the lock, since freeing a bucket may run user code.
  Tensor old_view;
  const MutexLock lock(mutex_);
  old_view = std::exchange(layout_.views[index], new_view);
  return gradients_[index].has_value ? ScaleAndAdd(new_view, 0, old_view)
                                     : absl::OkStatus();
}

absl::Status BucketReducer::LayOutBuckets(std::vector<int64_t> order) {
  if (const MutexLock lock(mutex_); order == order_) return absl::OkStatus();
  const auto is_index = [&](int64_t index) { return CheckIndex(index).ok(); };
  if (!std::ranges::all_of(order, is_index)) {
    return DataLoss("rank 0's order is damaged");
  }
  {
    // Leave only the views to hold the old buckets. Each bucket is then freed
    // as soon as its last gradient has moved.
    const MutexLock lock(mutex_);
    std::ranges::fill(layout_.buckets, Tensor());
  }
  TANDEM_ASSIGN_OR_RETURN(BucketLayout layout,
                          BucketLayout::Create(
                              specs_, order, bucket_bytes_, bucket_allocator_,
                              [this](size_t index, const Tensor& new_view) {
                                return MoveGradient(index, new_view);
                              }));
  const MutexLock lock(mutex_);
  std::swap(layout_, layout);
  order_ = std::move(order);
  step_ = {std::vector<size_t>(layout_.buckets.size())};
  return absl::OkStatus();
}

}  // namespace tandem::autograd::ddp
