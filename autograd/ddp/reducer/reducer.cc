// The collectives of a step, which are the same on every rank:
//   the roll call    how many ranks take part; one that has joined waits for it
//   each bucket
//   the audit        which gradients some rank has, and which came late on
//   some;
//                    and the CollectiveOrderHash
//   each late gradient
//   after the first step, rank 0's order

#include "tandem/autograd/ddp/reducer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tandem/autograd/ddp/reducer/bucket_layout.h"
#include "tandem/autograd/ddp/reducer/collective_order_hash.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::ddp {
namespace {

using c10d::ProcessGroup;

// Each rank adds it to the roll call, which a call of the user's might
// resemble.
constexpr uint32_t kWatchword = 0x7A4DE3;

// In the audit, where the greatest counts.
enum Use : uint8_t { kUnused, kUsed, kLate };

// target = kept * target + scale * source, on the target's stream.
absl::Status Blend(const Tensor& target, double kept, const Tensor& source,
                   double scale = 1) {
  const Stream stream = target.storage().stream();
  OpContext{stream}.Use(source);
  target.MarkChanged();
  if (kept == 0) {
    return kernels::CombineUnchecked(target, {{scale, source}}, 0, stream);
  }
  return kernels::CombineUnchecked(target, {{kept, target}, {scale, source}}, 0,
                                   stream);
}

Future<> RunHook(const CommunicationHook& hook, const ProcessGroup& group,
                 const Bucket& bucket) {
  return hook(group, bucket)
      .Then([values = bucket.values](const Tensor& average) {
        if (!AreAlike(average, values)) {
          return InvalidArgument("the communication hook gave %s for %s",
                                 DescribeWithDevice(average),
                                 DescribeWithDevice(values));
        }
        return average.data() == values.data() ? absl::OkStatus()
                                               : Blend(values, 0, average);
      });
}

class BucketReducer final : public Reducer {
 public:
  BucketReducer(ProcessGroup group, MetadataCollectives books,
                std::vector<GradientForm> forms, size_t bucket_bytes,
                CommunicationHook hook)
      : group_(std::move(group)),
        books_(std::move(books)),
        forms_(std::move(forms)),
        bucket_bytes_(bucket_bytes),
        hook_(hook ? std::make_shared<CommunicationHook>(std::move(hook))
                   : nullptr),
        trail_(std::make_shared<CollectiveOrderHash>(group_)),
        slots_(forms_.size()) {}

  absl::Status Prepare() {
    TANDEM_ASSIGN_OR_RETURN(roll_, Tensor::Empty({2}, DType::kUInt32));
    TANDEM_ASSIGN_OR_RETURN(audit_, Tensor::Empty({std::ssize(forms_) +
                                                   CollectiveOrderHash::kBytes},
                                                  DType::kUInt8));
    std::vector<int64_t> order(forms_.size());
    std::iota(order.rbegin(), order.rend(), 0);
    return LayOut(std::move(order));
  }

  Tensor view(size_t index) const override {
    const MutexLock lock(mutex_);
    return index < slots_.size() ? layout_.views[index] : Tensor();
  }

  std::optional<Tensor> gradient(size_t index) const override {
    const MutexLock lock(mutex_);
    if (index >= slots_.size() || !slots_[index].has_value) return std::nullopt;
    return layout_.views[index];
  }

  void Clear(size_t index) override {
    const MutexLock lock(mutex_);
    if (index >= slots_.size() || slots_[index].is_ready) return;
    slots_[index] = {};
  }

  absl::Status Add(size_t index, const Tensor& gradient) override {
    TANDEM_RETURN_IF_ERROR(CheckIndex(index));
    const Tensor target = view(index);
    if (!AreAlike(gradient, target)) {
      return InvalidArgument("gradient %d is %s, not %s", index,
                             DescribeWithDevice(target),
                             DescribeWithDevice(gradient));
    }
    return Settle(Accumulate(index, gradient));
  }

  absl::Status MarkReady(size_t index, const Stream& stream) override {
    TANDEM_RETURN_IF_ERROR(CheckIndex(index));
    const Tensor target = view(index);
    if (const Stream home = target.storage().stream(); stream != home) {
      stream.Record().WaitOn(home);
      target.RecordStream(stream);
    }
    {
      const MutexLock lock(mutex_);
      TANDEM_RETURN_IF_ERROR(failure_);
      Slot& slot = slots_[index];
      if (slot.is_ready) {
        return FailedPrecondition(
            "gradient %d was marked ready twice in one step", index);
      }
      slot.has_value = true;
      slot.use = kUsed;
      SetReady(index);
    }
    StartFullBuckets();
    return absl::OkStatus();
  }

  absl::Status Finish() override { return Settle(FinishStep()); }

  absl::StatusOr<std::optional<int>> Join() override {
    absl::StatusOr<std::optional<int>> source = AnswerUntilAllHaveJoined();
    TANDEM_RETURN_IF_ERROR(Settle(source.status()));
    return source;
  }

  void Abort(const absl::Status& cause) override {
    Settle(cause.ok() ? Cancelled("the step was given up") : cause)
        .IgnoreError();
  }

  std::vector<std::vector<size_t>> buckets() const override {
    const MutexLock lock(mutex_);
    std::vector<std::vector<size_t>> members(layout_.buckets.size());
    for (const int64_t index : order_) {
      members[layout_.bucket_of[index]].push_back(index);
    }
    return members;
  }

 private:
  struct Slot {
    bool has_value = false;
    bool is_ready = false;
    Use use = kUnused;  // In this step.
    std::optional<Tensor> late;
  };

  // What lasts for one step.
  struct Step {
    std::vector<size_t> ready;  // How many gradients of each bucket are.
    std::vector<int64_t> order;
    std::optional<Future<>> roll_call;
    std::vector<Future<>> reductions;  // Of the first buckets.
  };

  absl::Status CheckIndex(size_t index) const {
    if (index < forms_.size()) return absl::OkStatus();
    return InvalidArgument("there is no gradient %d among %d", index,
                           forms_.size());
  }

  // Makes an error everyone's.
  absl::Status Settle(const absl::Status& status) {
    if (status.ok()) return status;
    group_.Abort(MessageOf(status));
    const MutexLock lock(mutex_);
    failure_.Update(status);
    for (Slot& slot : slots_) slot.has_value = false;
    return status;
  }

  // An optimizer on the parameter's stream may still be reading the view.
  const Tensor& ViewToWrite(size_t index)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Tensor& target = layout_.views[index];
    const Stream& reader = forms_[index].op_context.stream;
    if (const Stream home = target.storage().stream(); reader != home) {
      reader.Record().WaitOn(home);
    }
    return target;
  }

  absl::Status Accumulate(size_t index, const Tensor& gradient) {
    std::optional<Tensor> copy;
    // Allocating may run the user's callbacks, so it is done outside the lock.
    while (true) {
      {
        const MutexLock lock(mutex_);
        TANDEM_RETURN_IF_ERROR(failure_);
        Slot& slot = slots_[index];
        if (layout_.bucket_of[index] >= step_.reductions.size()) {
          slot.use = kUsed;
          return Blend(ViewToWrite(index),
                       std::exchange(slot.has_value, true) ? 1 : 0, gradient);
        }
        slot.use = kLate;
        if (slot.late) return Blend(*slot.late, 1, gradient);
        slot.late = copy;
        if (copy) return absl::OkStatus();
      }
      TANDEM_ASSIGN_OR_RETURN(copy, forms_[index].op_context.Copy(gradient));
    }
  }

  void SetReady(size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    slots_[index].is_ready = true;
    ++step_.ready[layout_.bucket_of[index]];
    if (!is_reordered_) step_.order.push_back(index);
  }

  void CallTheRoll(bool takes_part) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (step_.roll_call) return;
    roll_.data<uint32_t>()[0] = takes_part ? 1 : 0;
    roll_.data<uint32_t>()[1] = kWatchword;
    step_.roll_call = books_.AllReduce(roll_, ReduceOp::kSum);
  }

  // Returns how many ranks take part.
  absl::StatusOr<uint32_t> AwaitRoll(const Future<>& roll_call) const {
    const absl::Status status = roll_call.Wait();
    if (absl::IsUnavailable(status) || absl::IsFailedPrecondition(status)) {
      return Annotate(
          status, "a rank is gone, or ran out of inputs and did not call Join");
    }
    TANDEM_RETURN_IF_ERROR(status);
    if (roll_.data<uint32_t>()[1] != kWatchword * group_.size()) {
      return FailedPrecondition(
          "some rank has issued a collective of its own instead");
    }
    return roll_.data<uint32_t>()[0];
  }

  void StartFullBuckets() {
    Promise<> unlocked;  // Keeps the hooks from starting under the lock.
    {
      const MutexLock lock(mutex_);
      std::vector<Future<>>& started = step_.reductions;
      for (size_t next = started.size();
           next < layout_.buckets.size() &&
           step_.ready[next] == layout_.sizes[next];
           ++next) {
        CallTheRoll(/*takes_part=*/true);
        const Bucket bucket = {next, layout_.buckets[next]};
        if (hook_ == nullptr) {
          trail_->Mark();
          started.push_back(
              group_.AllReduce(bucket.values, ReduceOp::kAverage));
          continue;
        }
        const Future<> turn = JoinAll(
            {unlocked.future(), next > 0 ? started.back() : Future<>()});
        started.push_back(
            turn.Then([hook = hook_, trail = trail_, group = group_, bucket] {
              trail->Mark();
              return RunHook(*hook, group, bucket);
            }));
      }
    }
    unlocked.Set();
  }

  // Counts whatever is not ready as it is, or as zeros. Fills in the audit.
  absl::Status CloseBuckets() {
    const MutexLock lock(mutex_);
    TANDEM_RETURN_IF_ERROR(failure_);
    CallTheRoll(/*takes_part=*/true);
    for (const int64_t index : order_) {
      const Slot& slot = slots_[index];
      audit_.data<uint8_t>()[index] = slot.use;
      if (slot.is_ready) continue;
      if (slot.use == kUnused) {
        const Tensor& target = ViewToWrite(index);
        TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(
            target, {}, 0, target.storage().stream()));
      }
      SetReady(index);
    }
    return absl::OkStatus();
  }

  // Leaves a fresh step in place of this one.
  Step TakeStep(std::vector<Slot>& slots) {
    const MutexLock lock(mutex_);
    slots = std::exchange(slots_, std::vector<Slot>(forms_.size()));
    return std::exchange(step_, {std::vector<size_t>(layout_.buckets.size())});
  }

  uint8_t* trail_bytes() const {
    return audit_.data<uint8_t>() + forms_.size();
  }

  Future<> StartAudit() {
    trail_->Write(trail_bytes());
    return books_.AllReduce(audit_, ReduceOp::kMax);
  }

  absl::Status FinishStep() {
    TANDEM_RETURN_IF_ERROR(CloseBuckets());
    StartFullBuckets();
    std::vector<Slot> slots;
    Step step = TakeStep(slots);
    // Until a hook has ended, it may issue more.
    Future<> audited;
    if (hook_ == nullptr) audited = StartAudit();
    TANDEM_ASSIGN_OR_RETURN(const uint32_t active, AwaitRoll(*step.roll_call));
    for (const Future<>& reduction : step.reductions) {
      TANDEM_RETURN_IF_ERROR(reduction.Wait());
    }
    if (hook_ != nullptr) audited = StartAudit();
    TANDEM_RETURN_IF_ERROR(audited.Wait());
    TANDEM_RETURN_IF_ERROR(CollectiveOrderHash::CheckAgreed(trail_bytes()));

    for (size_t index = 0; index < slots.size(); ++index) {
      if (audit_.data<uint8_t>()[index] != kLate) continue;
      TANDEM_RETURN_IF_ERROR(ReduceLate(index, slots[index].late));
    }
    TANDEM_RETURN_IF_ERROR(
        Publish(static_cast<double>(group_.size()) / active));
    if (std::exchange(is_reordered_, true)) return absl::OkStatus();
    TANDEM_ASSIGN_OR_RETURN(step.order,
                            books_.OfRankZero(std::move(step.order)));
    return LayOut(std::move(step.order));
  }

  absl::Status ReduceLate(size_t index, std::optional<Tensor> late) {
    if (!late) {
      const GradientForm& form = forms_[index];
      TANDEM_ASSIGN_OR_RETURN(late,
                              form.op_context.Full(form.shape, form.dtype, 0));
    }
    TANDEM_RETURN_IF_ERROR(group_.AllReduce(*late, ReduceOp::kAverage).Wait());
    return Blend(view(index), 1, *late);
  }

  absl::Status Publish(double scale) {
    const MutexLock lock(mutex_);
    for (size_t index = 0; index < slots_.size(); ++index) {
      slots_[index].has_value = audit_.data<uint8_t>()[index] != kUnused;
    }
    for (const Tensor& bucket : layout_.buckets) {
      if (scale != 1) TANDEM_RETURN_IF_ERROR(Blend(bucket, 0, bucket, scale));
    }
    return absl::OkStatus();
  }

  absl::Status LayOut(std::vector<int64_t> order) {
    if (const MutexLock lock(mutex_); order == order_) return absl::OkStatus();
    const auto is_index = [&](int64_t index) { return CheckIndex(index).ok(); };
    if (!std::ranges::all_of(order, is_index)) {
      return DataLoss("rank 0's order is damaged");
    }
    TANDEM_ASSIGN_OR_RETURN(
        BucketLayout layout,
        BucketLayout::Create(forms_, order, bucket_bytes_, group_.allocator()));
    const MutexLock lock(mutex_);
    for (size_t index = 0; index < slots_.size(); ++index) {
      if (!slots_[index].has_value) continue;
      TANDEM_RETURN_IF_ERROR(
          Blend(layout.views[index], 0, layout_.views[index]));
    }
    std::swap(layout_, layout);
    order_ = std::move(order);
    step_ = {std::vector<size_t>(layout_.buckets.size())};
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<int>> AnswerUntilAllHaveJoined() {
    int64_t answered = 0;
    for (std::vector<Slot> dropped; true; ++answered) {
      Future<> roll_call;
      if (TakeStep(dropped).roll_call) {
        return FailedPrecondition("Join was called in the middle of a step");
      }
      {
        const MutexLock lock(mutex_);
        TANDEM_RETURN_IF_ERROR(failure_);
        CallTheRoll(/*takes_part=*/false);
        roll_call = *step_.roll_call;
      }
      TANDEM_ASSIGN_OR_RETURN(const uint32_t active, AwaitRoll(roll_call));
      if (active > 0) {
        TANDEM_RETURN_IF_ERROR(FinishStep());
      } else {
        TakeStep(dropped);
        break;
      }
    }
    TANDEM_ASSIGN_OR_RETURN(
        const MetadataCollectives::Numbers most,
        books_.Reduced(
            {answered, -(answered == 0 ? group_.rank() : group_.size())},
            ReduceOp::kMax));
    if (most[0] == 0) return std::nullopt;
    return static_cast<int>(-most[1]);
  }

  const ProcessGroup group_;
  const MetadataCollectives books_;
  const std::vector<GradientForm> forms_;
  const size_t bucket_bytes_;
  const std::shared_ptr<const CommunicationHook> hook_;
  const std::shared_ptr<CollectiveOrderHash> trail_;
  Tensor roll_;
  Tensor audit_;
  bool is_reordered_ = false;

  mutable Mutex mutex_;
  BucketLayout layout_ ABSL_GUARDED_BY(mutex_);
  std::vector<int64_t> order_ ABSL_GUARDED_BY(mutex_);  // That it was made for.
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  Step step_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::unique_ptr<Reducer>> Build(
    const ProcessGroup& group, const MetadataCollectives& books,
    absl::Span<const Tensor> parameters, const ReducerOptions& options) {
  std::vector<GradientForm> forms;
  for (const Tensor& parameter : parameters) {
    forms.push_back({{parameter.shape().begin(), parameter.shape().end()},
                     parameter.dtype(),
                     OpContext::Of(parameter)});
  }
  TANDEM_ASSIGN_OR_RETURN(
      const MetadataCollectives::Numbers bytes,
      books.OfRankZero({static_cast<int64_t>(options.bucket_bytes)}));
  auto reducer = std::make_unique<BucketReducer>(group, books, std::move(forms),
                                                 bytes[0], options.hook);
  TANDEM_RETURN_IF_ERROR(reducer->Prepare());
  return reducer;
}

}  // namespace

Tensor Reducer::view(size_t index, const Stream& stream) const {
  Tensor tensor = view(index);
  OpContext{stream}.Use(tensor);
  return tensor;
}

absl::StatusOr<std::unique_ptr<Reducer>> Reducer::Create(
    const ProcessGroup& group, absl::Span<const Tensor> parameters,
    const ReducerOptions& options) {
  // The peers would wait for a rank that failed alone.
  const auto tell_all = [&](const absl::Status& error) {
    group.Abort(MessageOf(error));
    return error;
  };
  const absl::StatusOr<MetadataCollectives> books =
      MetadataCollectives::Create(group);
  if (!books.ok()) return tell_all(books.status());
  TANDEM_RETURN_IF_ERROR(books->CheckAlike(parameters, options.names));
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (IsFloatingPoint(parameters[index].dtype())) continue;
    return InvalidArgument("parameter %d is %s, which is not floating-point",
                           index, parameters[index].Describe());
  }
  auto reducer = Build(group, *books, parameters, options);
  if (!reducer.ok()) return tell_all(reducer.status());
  return reducer;
}

}  // namespace tandem::autograd::ddp
