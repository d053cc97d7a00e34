#include "tandem/autograd/ddp/data_parallel.h"

#include <deque>
#include <map>
#include <vector>

#include "tandem/autograd/graph/leaf.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::ddp {

// Connects the parameters' leaves to a Reducer.
class DataParallel::State : public std::enable_shared_from_this<State> {
 public:
  State(c10d::ProcessGroup group, Variables parameters,
        std::unique_ptr<Reducer> reducer)
      : group_(std::move(group)),
        parameters_(std::move(parameters)),
        reducer_(std::move(reducer)),
        is_marked_(parameters_.size()) {}

  ~State() {
    for (size_t index = 0; index < keepers_.size(); ++index) {
      VariableAccess::LeafOf(parameters_[index])
          ->HandBack(reducer_->gradient(index));
    }
  }

  Reducer& reducer() const { return *reducer_; }

  absl::Status BindLeaves() {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      // A leaf that is using its keeper keeps all of this alive.
      const auto earlier = VariableAccess::LeafOf(parameters_[index])
                               ->Bind({shared_from_this(),
                                       &keepers_.emplace_back(*this, index)});
      if (!earlier.ok()) {
        keepers_.pop_back();
        return Annotate(earlier.status(),
                        absl::StrFormat("parameter %d", index));
      }
      if (*earlier) TANDEM_RETURN_IF_ERROR(reducer_->Add(index, **earlier));
    }
    return absl::OkStatus();
  }

  absl::Status Broadcast(int root, absl::Span<const Tensor> more = {}) const {
    std::vector<Future<>> sent;
    for (const Variable& parameter : parameters_) {
      sent.push_back(group_.Broadcast(parameter.value(), root));
    }
    for (const Tensor& tensor : more) {
      sent.push_back(group_.Broadcast(tensor, root));
    }
    absl::Status status;
    for (const Future<>& each : sent) status.Update(each.Wait());
    return status;
  }

  void CountNoSyncScopes(int change) {
    const MutexLock lock(mutex_);
    no_sync_scopes_ += change;
  }

  absl::Status CheckIdle() {
    const MutexLock lock(mutex_);
    if (passes_.empty()) return absl::OkStatus();
    return FailedPrecondition("a backward pass is still running");
  }

  absl::Status FinishStep() {
    std::vector<bool> is_marked(parameters_.size());
    {
      const MutexLock lock(mutex_);
      is_marked.swap(is_marked_);
    }
    for (size_t index = parameters_.size(); index-- > 0;) {
      if (is_marked[index] || !reducer_->gradient(index)) continue;
      TANDEM_RETURN_IF_ERROR(reducer_->MarkReady(index));
    }
    return Annotate(reducer_->Finish(), "cannot average the gradients");
  }

 private:
  class Keeper final : public GradientOwner {
   public:
    Keeper(State& state, size_t index) : state_(state), index_(index) {}

    absl::Status Expect(engine::Pass& pass) override {
      return state_.Follow(pass.outermost()).status();
    }
    absl::Status Add(engine::Pass& pass, const Tensor& gradient) override {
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

  // The averages of a step with a sink go there. They are copied, since the
  // next step reuses the buckets.
  absl::Status HandOver(GradientSink* sink) const {
    for (size_t index = 0; sink != nullptr && index < parameters_.size();
         ++index) {
      const std::optional<Tensor> average = reducer_->gradient(index);
      if (!average) continue;
      Leaf& leaf = *VariableAccess::LeafOf(parameters_[index]);
      leaf.op_context().Use(*average);
      TANDEM_RETURN_IF_ERROR(sink->Add(leaf, *average, /*can_take=*/false));
      reducer_->Clear(index);
    }
    return absl::OkStatus();
  }

  // Sees to the end of `pass`, if that has not been done. Returns whether it is
  // a step.
  absl::StatusOr<bool> Follow(engine::Pass& pass) {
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
            status = self->HandOver(GradientSink::Of(pass));
          }
          if (!status.ok()) self->reducer_->Abort(status);
          const MutexLock lock(self->mutex_);
          self->passes_.erase(&pass);
          return status;
        });
    return is_step;
  }

  absl::Status Add(engine::Pass& pass, size_t index, const Tensor& gradient) {
    TANDEM_ASSIGN_OR_RETURN(const bool is_step, Follow(pass));
    TANDEM_RETURN_IF_ERROR(reducer_->Add(index, gradient));
    {
      const MutexLock lock(mutex_);
      // A nested pass may have been here before.
      if (!is_step || is_marked_[index]) return absl::OkStatus();
      is_marked_[index] = true;
    }
    return reducer_->MarkReady(index);
  }

  const c10d::ProcessGroup group_;
  const Variables parameters_;
  const std::unique_ptr<Reducer> reducer_;
  std::deque<Keeper> keepers_;  // Of the first parameters.

  Mutex mutex_;
  int no_sync_scopes_ ABSL_GUARDED_BY(mutex_) = 0;
  // Those that are running, and whether each is a step. A step is alone.
  std::map<const engine::Pass*, bool> passes_ ABSL_GUARDED_BY(mutex_);
  std::vector<bool> is_marked_ ABSL_GUARDED_BY(mutex_);
};

DataParallel::NoSyncScope::NoSyncScope(const DataParallel& parallel)
    : state_(parallel.state_) {
  state_->CountNoSyncScopes(1);
}

DataParallel::NoSyncScope::~NoSyncScope() { state_->CountNoSyncScopes(-1); }

absl::StatusOr<DataParallel> DataParallel::Create(
    const c10d::ProcessGroup& group, Variables parameters,
    ReducerOptions options) {
  // The peers would wait for a rank that failed alone.
  const auto tell_all = [&](const absl::Status& error) {
    if (!error.ok()) group.Abort(MessageOf(error));
    return Annotate(error, "DataParallel");
  };
  TANDEM_RETURN_IF_ERROR(tell_all(CheckParameters(parameters)));
  std::vector<Tensor> values;
  for (const Variable& parameter : parameters) {
    if (options.names.size() == values.size()) {
      options.names.push_back(VariableAccess::LeafOf(parameter)->own_name());
    }
    values.push_back(parameter.value());
  }
  auto reducer = Reducer::Create(group, values, options);
  TANDEM_RETURN_IF_ERROR(Annotate(reducer.status(), "DataParallel"));
  auto state = std::make_shared<State>(group, std::move(parameters),
                                       *std::move(reducer));
  TANDEM_RETURN_IF_ERROR(tell_all(state->BindLeaves()));
  TANDEM_RETURN_IF_ERROR(tell_all(state->Broadcast(0)));
  return DataParallel(std::move(state));
}

absl::Status DataParallel::Synchronize() const {
  TANDEM_RETURN_IF_ERROR(Annotate(state_->CheckIdle(), "Synchronize"));
  return state_->FinishStep();
}

absl::Status DataParallel::Join(absl::Span<const Tensor> state) const {
  const auto join = [&] {
    TANDEM_RETURN_IF_ERROR(state_->CheckIdle());
    TANDEM_ASSIGN_OR_RETURN(const std::optional<int> source,
                            state_->reducer().Join());
    return source ? state_->Broadcast(*source, state) : absl::OkStatus();
  };
  return Annotate(join(), "Join");
}

const Reducer& DataParallel::reducer() const { return state_->reducer(); }

}  // namespace tandem::autograd::ddp
