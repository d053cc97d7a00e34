#include "tandem/autograd/checkpoint.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/autograd/ops/operation.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd {
namespace {

using internal::Keeper;
using internal::Saved;
using Region = std::function<Variables(absl::Span<const Variable>)>;

// Collects what the second call saves.
class Collector final : public Keeper {
 public:
  uint32_t Put(const Tensor& value) override {
    values.emplace_back(value);
    return values.size() - 1;
  }

  absl::StatusOr<Tensor> Take(uint32_t number) override {
    return *values[number];
  }

  void Watch(const Tensor& /*value*/) override {}
  bool is_recomputing() const override { return true; }

  std::vector<std::optional<Tensor>> values;
};

// Drops what the first call saves, and makes the second when it is asked for
// any.
class Recomputation final : public Keeper {
 public:
  Recomputation(Region function, absl::Span<const Variable> inputs)
      : function_(std::move(function)), outer_(internal::mode.keeper) {
    for (const Variable& input : inputs) {
      inputs_.push_back(Saved::Operand(input));
    }
    if (internal::mode.stream != nullptr) stream_ = *internal::mode.stream;
  }

  Variables MakeFirstCall(absl::Span<const Variable> inputs) {
    const internal::Override<Keeper*> scope(internal::mode.keeper, this);
    const internal::Override<bool> calling(is_in_first_call_, true);
    return function_(inputs);
  }

  void Watch(const Tensor& value) override {
    if (outer_ != nullptr) outer_->Watch(value);
    watched_.emplace_back(value, value.storage().version());
  }

  bool is_recomputing() const override {
    return outer_ != nullptr && outer_->is_recomputing();
  }

  uint32_t Put(const Tensor& value) override {
    forms_.emplace_back(value.dtype(),
                        Dims(value.shape().begin(), value.shape().end()));
    return forms_.size() - 1;
  }

  // Each is given out once, so that it is freed as the pass goes.
  absl::StatusOr<Tensor> Take(uint32_t number) override {
    if (const MutexLock lock(mutex_);
        number < values_.size() && values_[number]) {
      return *std::exchange(values_[number], std::nullopt);
    }
    auto values = CatchExceptions([&] { return Recompute(); });
    TANDEM_RETURN_IF_ERROR(
        Annotate(values.status(), "recomputing a checkpoint"));
    Tensor value = *std::exchange((*values)[number], std::nullopt);
    const MutexLock lock(mutex_);
    values_.swap(*values);
    return value;
  }

 private:
  absl::StatusOr<std::vector<std::optional<Tensor>>> Recompute() const {
    if (is_in_first_call_) {
      return FailedPrecondition("a pass cannot run inside its function");
    }
    for (const auto& [value, version] : watched_) {
      if (value.storage().version() == version) continue;
      return FailedPrecondition("a %s that it uses has been changed in place",
                                value.Describe());
    }
    const auto collector = MakeRef<Collector>();
    const internal::Override<internal::Mode> scope(internal::mode,
                                                   {.stream = &stream_});
    Variables inputs;
    for (const Saved& input : inputs_) {
      TANDEM_RETURN_IF_ERROR(inputs.emplace_back(input.Load(nullptr)).status());
    }
    internal::mode.keeper = collector.get();
    for (const Variable& result : function_(inputs)) {
      TANDEM_RETURN_IF_ERROR(result.status());
    }
    const std::vector<std::optional<Tensor>>& values = collector->values;
    if (values.size() != forms_.size()) {
      return FailedPrecondition("it saved %d values the first time, and now %d",
                                forms_.size(), values.size());
    }
    for (size_t i = 0; i < values.size(); ++i) {
      const auto& [dtype, shape] = forms_[i];
      if (values[i]->dtype() != dtype || values[i]->shape() != shape) {
        return FailedPrecondition("it saved %s%s the first time, and now %s",
                                  NameOf(dtype), ShapeToString(shape),
                                  values[i]->Describe());
      }
    }
    return values;
  }

  const Region function_;
  std::vector<Saved> inputs_;
  Stream stream_;

  // These are fixed after the first call.
  Keeper* const outer_;  // Valid only during it.
  bool is_in_first_call_ = false;
  std::vector<std::pair<DType, Dims>> forms_;
  std::vector<std::pair<Tensor, uint32_t>> watched_;  // With its version.

  Mutex mutex_;
  std::vector<std::optional<Tensor>> values_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

Variables Checkpoint(Region function, absl::Span<const Variable> inputs) {
  if (!function) {
    return {
        Variable::Failed(InvalidArgument("Checkpoint: there is no function"))};
  }
  if (!internal::mode.records) return function(inputs);
  return MakeRef<Recomputation>(std::move(function), inputs)
      ->MakeFirstCall(inputs);
}

Variable Checkpoint(std::function<Variable(const Variable&)> function,
                    const Variable& input) {
  if (!function) return Checkpoint(Region(), {})[0];
  return Checkpoint(
      [function = std::move(function)](absl::Span<const Variable> inputs) {
        return Variables{function(inputs[0])};
      },
      absl::MakeConstSpan(&input, 1))[0];
}

}  // namespace tandem::autograd
