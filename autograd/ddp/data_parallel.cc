#include "tandem/autograd/ddp/data_parallel.h"

#include <atomic>
#include <utility>

#include "tandem/autograd/leaf.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {

// Connects the parameters' leaves to a Reducer.
class DataParallel::State : public std::enable_shared_from_this<State> {
 public:
  State(std::vector<Variable> parameters, Reducer reducer)
      : parameters_(std::move(parameters)),
        reducer_(std::move(reducer)),
        bindings_(parameters_.size()) {}

  absl::Status BindLeaves() {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      bindings_[index] = {reducer_.gradient(index),
                          [this, index](engine::Pass& pass) {
                            return OnAccumulated(index, pass);
                          }};
      // A leaf that is using its binding keeps all of this alive.
      TANDEM_RETURN_IF_ERROR(
          Annotate(parameters_[index].leaf()->Bind(
                       {shared_from_this(), &bindings_[index]}),
                   absl::StrFormat("parameter %d", index)));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status OnAccumulated(size_t index, engine::Pass& pass) {
    engine::Pass* current = nullptr;
    if (pass_.compare_exchange_strong(current, &pass)) {
      pass.AddFinalCallback(
          [self = shared_from_this()](const absl::Status& status) {
            return self->EndPass(status);
          });
    } else if (current != &pass) {
      // This one has written to buckets that the other is reducing.
      constexpr char kReason[] =
          "two backward passes reached its parameters at once";
      reducer_.group().Abort(kReason);
      return FailedPrecondition("DataParallel: %s", kReason);
    }
    return reducer_.MarkReady(index);
  }

  absl::Status EndPass(absl::Status status) {
    for (size_t index = 0; index < parameters_.size() && status.ok(); ++index) {
      if (reducer_.is_ready(index)) continue;
      parameters_[index].leaf()->EnsureGrad();
      status = reducer_.MarkReady(index);
    }
    if (status.ok()) {
      status = Annotate(reducer_.Finish(), "cannot average the gradients");
    } else {
      reducer_.Abort(status);
    }
    pass_.store(nullptr);
    return status;
  }

  const std::vector<Variable> parameters_;
  Reducer reducer_;
  std::vector<Leaf::Binding> bindings_;
  std::atomic<engine::Pass*> pass_ = nullptr;  // The one that may use reducer_.
};

absl::StatusOr<DataParallel> DataParallel::Create(
    const c10d::ProcessGroup& group, std::vector<Variable> parameters,
    const ReducerOptions& options) {
  const auto create = [&]() -> absl::StatusOr<std::shared_ptr<State>> {
    TANDEM_RETURN_IF_ERROR(CheckParameters(parameters));
    std::vector<Tensor> values;
    values.reserve(parameters.size());
    for (const Variable& parameter : parameters) {
      values.push_back(parameter.value());
    }
    TANDEM_ASSIGN_OR_RETURN(Reducer reducer,
                            Reducer::Create(group, values, options));
    auto state =
        std::make_shared<State>(std::move(parameters), std::move(reducer));
    TANDEM_RETURN_IF_ERROR(state->BindLeaves());
    for (const Tensor& value : values) {
      TANDEM_RETURN_IF_ERROR(group.Broadcast(value, 0).Wait());
    }
    return state;
  };
  absl::StatusOr<std::shared_ptr<State>> state = create();
  if (!state.ok()) return Annotate(state.status(), "DataParallel");
  return DataParallel(*std::move(state));
}

}  // namespace tandem::autograd::ddp
