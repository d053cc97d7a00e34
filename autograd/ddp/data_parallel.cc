#include "tandem/autograd/ddp/data_parallel.h"

#include <deque>
#include <map>
#include <vector>

#include "tandem/autograd/ddp/reducer/bucket_reducer.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/autograd/ddp/replica/replica.h"
#include "tandem/autograd/graph/leaf.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::ddp {

// Connects the parameters' leaves to a Reducer. Each leaf gets a GradientOwner
// that forwards here, so the gradients live in the reducer's buckets. A step
// goes like this:
// - Before any node runs, the leaves announce the pass. TrackPass registers it,
//   and gives it a final callback.
// - As each gradient arrives, Add puts it in its bucket and marks it ready. The
//   reducer starts to average each bucket once it is full.
// - The final callback calls FinishStep, which waits for all the averages. If
//   the pass has failed, the callback aborts the reducer instead.
//
// A nested pass counts as part of its outermost pass. Passes under NoSync may
// overlap each other, but a step may overlap no other pass.
//
// Thread-safe. The leaves call in from whichever threads run them. `mutex_` is
// never held during a call to the reducer.
class DataParallel::State : public std::enable_shared_from_this<State> {
 public:
  State(c10d::ProcessGroup group, Replica replica,
        std::unique_ptr<BucketReducer> reducer)
      : group_(std::move(group)),
        parameters_(std::move(replica.trainable)),
        weights_(std::move(replica.weights)),
        buffers_(std::move(replica.buffers)),
        reducer_(std::move(reducer)),
        is_marked_ready_(parameters_.size()) {}

  // Gives the gradients back to the leaves, so that grad() keeps its value.
  // Those in the group's memory are copied out of it, if there is room. The
  // reducer goes first, so that each bucket is freed with its last gradient.
  ~State() {
    std::vector<std::optional<Tensor>> gradients(owners_.size());
    for (size_t index = 0; index < gradients.size(); ++index) {
      gradients[index] = reducer_->gradient(index);
    }
    reducer_.reset();
    for (size_t index = 0; index < gradients.size(); ++index) {
      Leaf& leaf = *VariableAccess::LeafOf(parameters_[index]);
      std::optional<Tensor>& gradient = gradients[index];
      if (gradient &&
          gradient->storage().allocator() != leaf.op_context().allocator) {
        gradient = leaf.op_context().Copy(*gradient).value_or(*gradient);
      }
      leaf.SetOwnSum(std::move(gradient));
    }
    group_.TrimMemory();  // For small buckets: see AllocateBucket.
  }

  Reducer& reducer() const { return *reducer_; }

  // Becomes the owner of every parameter's gradient, and moves any gradient
  // that a parameter already has into the reducer.
  absl::Status TakeOverGradients() {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      // The pointer to the owner shares ownership of this State, so a leaf that
      // is calling its owner keeps the State alive.
      const auto earlier =
          VariableAccess::LeafOf(parameters_[index])
              ->SetOwner(
                  {shared_from_this(), &owners_.emplace_back(*this, index)});
      if (!earlier.ok()) {
        owners_.pop_back();
        return Annotate(earlier.status(),
                        absl::StrFormat("parameter %d", index));
      }
      if (*earlier) TANDEM_RETURN_IF_ERROR(reducer_->Add(index, **earlier));
    }
    return absl::OkStatus();
  }

  // Overwrites the parameters, the buffers and the tensors in `more` with those
  // of rank `root`. Blocks until all are done.
  absl::Status Broadcast(int root, absl::Span<const Tensor> more = {}) const {
    TANDEM_RETURN_IF_ERROR(BroadcastEach(weights_, root));
    TANDEM_RETURN_IF_ERROR(BroadcastBuffers(root));
    return BroadcastEach(more, root);
  }

  absl::Status BroadcastBuffers(int root) const {
    return BroadcastEach(buffers_, root);
  }

  void AdjustNoSyncScopes(int change) {
    const MutexLock lock(mutex_);
    no_sync_scopes_ += change;
  }

  // Fails if a pass that reaches the parameters is running.
  absl::Status CheckIdle() {
    const MutexLock lock(mutex_);
    if (passes_.empty()) return absl::OkStatus();
    return FailedPrecondition("a backward pass is still running");
  }

  // Ends a step, and blocks until the gradients are averaged. Gradients that
  // this step did not reach, but that have a value from earlier passes, are
  // first marked ready, so that the reducer does not count them as zeros.
  absl::Status FinishStep() {
    std::vector<bool> is_marked_ready(parameters_.size());
    {
      const MutexLock lock(mutex_);
      is_marked_ready.swap(is_marked_ready_);
    }
    for (size_t index = parameters_.size(); index-- > 0;) {
      if (is_marked_ready[index] || !reducer_->gradient(index)) continue;
      TANDEM_RETURN_IF_ERROR(reducer_->MarkReady(index));
    }
    return Annotate(reducer_->Finish(), "cannot average the gradients");
  }

 private:
  // The GradientOwner of parameter number `index`, which forwards to the State.
  class ParameterOwner final : public GradientOwner {
   public:
    ParameterOwner(State& state, size_t index) : state_(state), index_(index) {}

    absl::Status Expect(engine::Pass& pass) override {
      return state_.TrackPass(pass.outermost()).status();
    }
    absl::Status Add(engine::Pass& pass, const Tensor& gradient) override {
      return state_.Add(pass.outermost(), index_, gradient);
    }
    absl::Status Add(engine::Pass& pass,
                     const internal::DeferredGradient& gradient) override {
      return state_.Add(pass.outermost(), index_, gradient);
    }
    std::optional<Tensor> grad() override {
      return state_.reducer_->gradient(index_);
    }
    void Clear() override { state_.reducer_->Clear(index_); }

   private:
    State& state_;
    const size_t index_;
  };

  // Overwrites `tensors` with those of rank `root`. Blocks until all are done.
  absl::Status BroadcastEach(absl::Span<const Tensor> tensors, int root) const {
    std::vector<Future<>> sent;
    sent.reserve(tensors.size());
    for (const Tensor& tensor : tensors) {
      sent.push_back(group_.Broadcast(tensor, root));
    }
    absl::Status status;
    for (const Future<>& each : sent) status.Update(each.Wait());
    return status;
  }

  // Moves the averages from the reducer to `sink`, if it is not null. They are
  // copied, since the next step reuses the buckets.
  absl::Status MoveAveragesToSink(GradientSink* sink) const {
    for (size_t index = 0; sink != nullptr && index < parameters_.size();
         ++index) {
      const std::optional<Tensor> average = reducer_->gradient(index);
      if (!average) continue;
      Leaf& leaf = *VariableAccess::LeafOf(parameters_[index]);
      leaf.op_context().WaitAndRecordUse(*average);
      TANDEM_RETURN_IF_ERROR(sink->Add(leaf, *average, /*can_take=*/false));
      reducer_->Clear(index);
    }
    return absl::OkStatus();
  }

  // Returns whether `pass` is a step, as opposed to a pass under NoSync. The
  // first call for a pass decides that, and adds the final callback that ends
  // the step. Fails the group if a step would overlap another pass.
  absl::StatusOr<bool> TrackPass(engine::Pass& pass) {
    bool is_step = false;
    bool collides = false;
    {
      const MutexLock lock(mutex_);
      if (const auto known = passes_.find(&pass); known != passes_.end()) {
        return known->second;
      }
      is_step = no_sync_scopes_ == 0;
      collides = !passes_.empty() && (is_step || passes_.begin()->second);
      if (!collides) passes_[&pass] = is_step;
    }
    if (collides) {
      absl::Status error = FailedPrecondition(
          "DataParallel: another backward pass reached its parameters during a "
          "step");
      reducer_->Abort(error);
      return error;
    }
    pass.AddFinalCallback(
        [self = shared_from_this(), &pass, is_step](absl::Status status) {
          if (status.ok() && is_step) status = self->FinishStep();
          if (status.ok() && is_step) {
            status = self->MoveAveragesToSink(GradientSink::Of(pass));
          }
          if (!status.ok()) self->reducer_->Abort(status);
          const MutexLock lock(self->mutex_);
          self->passes_.erase(&pass);
          return status;
        });
    return is_step;
  }

  // The overloads of AddToReducer add `gradient` to that of parameter `index`.
  // A deferred one is computed straight into its bucket, unless it is late.
  absl::Status AddToReducer(size_t index, const Tensor& gradient) {
    return reducer_->Add(index, gradient);
  }
  absl::Status AddToReducer(size_t index,
                            const internal::DeferredGradient& gradient) {
    TANDEM_ASSIGN_OR_RETURN(const bool is_added,
                            reducer_->TryAddInPlace(
                                index,
                                [&](const Tensor& view, bool accumulate) {
                                  return gradient.WriteRows(view, 0,
                                                            accumulate);
                                }));
    if (is_added) return absl::OkStatus();
    TANDEM_ASSIGN_OR_RETURN(const Tensor late, gradient.Evaluate());
    return reducer_->Add(index, late);
  }

  // Adds `gradient` to that of parameter `index`. In a step, also marks it
  // ready.
  template <typename Gradient>
  absl::Status Add(engine::Pass& pass, size_t index, const Gradient& gradient) {
    TANDEM_ASSIGN_OR_RETURN(const bool is_step, TrackPass(pass));
    TANDEM_RETURN_IF_ERROR(AddToReducer(index, gradient));
    {
      const MutexLock lock(mutex_);
      // Nested passes can reach a parameter more than once in one step.
      if (!is_step || is_marked_ready_[index]) return absl::OkStatus();
      is_marked_ready_[index] = true;
    }
    return reducer_->MarkReady(index);
  }

  const c10d::ProcessGroup group_;
  // The trainable parameters, numbered as the reducer's gradients are.
  const Variables parameters_;
  // The tensors that are broadcast: see Replica.
  const std::vector<Tensor> weights_;
  const std::vector<Tensor> buffers_;
  std::unique_ptr<BucketReducer> reducer_;

  // One for each parameter that has been taken over so far. A deque, because
  // the leaves point to its elements.
  std::deque<ParameterOwner> owners_;

  Mutex mutex_;
  int no_sync_scopes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The passes that are running, and whether each is a step. If there is a
  // step, it is the only entry.
  std::map<const engine::Pass*, bool> passes_ ABSL_GUARDED_BY(mutex_);
  // Whether each parameter has been marked ready in the current step.
  std::vector<bool> is_marked_ready_ ABSL_GUARDED_BY(mutex_);
};

DataParallel::NoSyncScope::NoSyncScope(const DataParallel& parallel)
    : state_(parallel.state_) {
  state_->AdjustNoSyncScopes(1);
}

DataParallel::NoSyncScope::~NoSyncScope() { state_->AdjustNoSyncScopes(-1); }

absl::StatusOr<DataParallel> DataParallel::Create(
    const c10d::ProcessGroup& group,
    // NOLINTNEXTLINE(performance-unnecessary-value-param): as released.
    Variables parameters, ReducerOptions options) {
  TANDEM_ASSIGN_OR_RETURN(
      DataParallel parallel,
      CreateWithoutBroadcast(group, parameters, std::move(options)));
  TANDEM_RETURN_IF_ERROR(Annotate(
      AbortGroupOnError(group, parallel.state_->Broadcast(0)), "DataParallel"));
  // Strided tensors were packed in the group's memory for their broadcast.
  group.TrimMemory();
  return parallel;
}

absl::StatusOr<DataParallel> DataParallel::CreateWithoutBroadcast(
    const c10d::ProcessGroup& group, const Variables& parameters,
    ReducerOptions options) {
  const auto abort_on_error = [&](const absl::Status& error) {
    return Annotate(AbortGroupOnError(group, error), "DataParallel");
  };
  absl::StatusOr<Replica> replica = Replica::Of(parameters, options.names);
  TANDEM_RETURN_IF_ERROR(abort_on_error(replica.status()));
  const auto metadata = MetadataCollectives::Create(group);
  TANDEM_RETURN_IF_ERROR(abort_on_error(metadata.status()));
  TANDEM_RETURN_IF_ERROR(
      Annotate(metadata->CheckParametersMatch(replica->values, replica->names,
                                              replica->roles),
               "DataParallel"));
  std::vector<Tensor> values;
  values.reserve(replica->trainable.size());
  for (const Variable& parameter : replica->trainable) {
    values.push_back(parameter.value());
  }
  options.names = replica->trainable_names;
  auto reducer = BucketReducer::Create(group, values, options);
  TANDEM_RETURN_IF_ERROR(Annotate(reducer.status(), "DataParallel"));
  auto state =
      std::make_shared<State>(group, *std::move(replica), *std::move(reducer));
  TANDEM_RETURN_IF_ERROR(abort_on_error(state->TakeOverGradients()));
  return DataParallel(std::move(state));
}

absl::Status DataParallel::Synchronize() const {
  TANDEM_RETURN_IF_ERROR(Annotate(state_->CheckIdle(), "Synchronize"));
  return state_->FinishStep();
}

absl::Status DataParallel::BroadcastBuffers(int root) const {
  absl::Status status = state_->CheckIdle();
  if (status.ok()) status = state_->BroadcastBuffers(root);
  return Annotate(status, "BroadcastBuffers");
}

absl::Status DataParallel::Join(absl::Span<const Tensor> state) const {
  const auto join = [&] {
    TANDEM_RETURN_IF_ERROR(state_->CheckIdle());
    TANDEM_ASSIGN_OR_RETURN(const std::optional<int> source,
                            state_->reducer().Join());
    // Buffers may differ even if all ranks made equally many steps.
    return state_->Broadcast(source.value_or(0), state);
  };
  return Annotate(join(), "Join");
}

const Reducer& DataParallel::reducer() const { return state_->reducer(); }

}  // namespace tandem::autograd::ddp
