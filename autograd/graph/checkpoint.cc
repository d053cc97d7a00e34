// Implements autograd/checkpoint.h.
//
// 1. Checkpoint calls the function under a FirstCall. Its operations build
// their usual nodes, but each value that they would save is dropped, and the
// node keeps only the value's index and a reference to the FirstCall.
//
// 2. When a backward step first asks for one of those values, the FirstCall
// calls the function again under a SecondCall, which collects all of them. The
// graph that the second call builds is thrown away.
//
// 3. The FirstCall hands out each value once and then forgets it, so memory is
// freed as the pass proceeds. A value that is asked for again, as by a second
// pass over a kept graph, causes another recomputation.
//
// The pass thus runs the original nodes, and there is no nested backward pass.
// Values are matched by index, so both calls must save the same sequence of
// values; their number, types and shapes are checked.

#include "tandem/autograd/checkpoint.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/autograd/ops/operation.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd {
namespace {

using internal::CheckpointCall;
using internal::SavedValue;
using CheckpointedFunction =
    std::function<Variables(absl::Span<const Variable>)>;

// The second call of a checkpointed function. It keeps every value that is
// saved.
class SecondCall final : public CheckpointCall {
 public:
  // `keys` are the random keys of the first call, which outlives this one's use
  // of them.
  explicit SecondCall(absl::Span<const uint64_t> keys) : unused_keys_(keys) {}

  uint32_t Save(const Tensor& value) override {
    values.emplace_back(value);
    return values.size() - 1;
  }

  absl::StatusOr<Tensor> Take(uint32_t index) override {
    return *values[index];
  }

  void Watch(const Tensor& /*value*/) override {}
  bool is_recomputing() const override { return true; }

  uint64_t RandomKey(absl::FunctionRef<uint64_t()> draw) override {
    if (unused_keys_.empty()) return draw();
    return std::exchange(unused_keys_, unused_keys_.subspan(1)).front();
  }

  std::vector<std::optional<Tensor>> values;  // By index. All are set.

 private:
  absl::Span<const uint64_t> unused_keys_;
};

// The first call of a checkpointed function, and what is needed to repeat it.
// The nodes that saved values during the call keep it alive.
//
// All methods but Take are called on the thread that calls Checkpoint. After
// Run has returned, any thread may call Take. Two threads that both miss a
// value each recompute, since the user's function must not run under the lock.
class FirstCall final : public CheckpointCall {
 public:
  FirstCall(CheckpointedFunction function, absl::Span<const Variable> inputs)
      : function_(std::move(function)),
        outer_(internal::mode.checkpoint),
        outer_key_source_(internal::mode.key_source) {
    for (const Variable& input : inputs) {
      inputs_.push_back(SavedValue::Operand(input));
    }
    if (internal::mode.stream != nullptr) stream_ = *internal::mode.stream;
  }

  // Calls the function, with this object as the thread's mode.checkpoint.
  Variables Run(absl::Span<const Variable> inputs) {
    const internal::Override<CheckpointCall*> scope(internal::mode.checkpoint,
                                                    this);
    const internal::Override<CheckpointCall*> keys(internal::mode.key_source,
                                                   this);
    const internal::Override<bool> calling(is_running_, true);
    return function_(inputs);
  }

  void Watch(const Tensor& value) override {
    // An enclosing checkpoint's second call will use the value too.
    if (outer_ != nullptr) outer_->Watch(value);
    watched_.emplace_back(value, value.storage().version());
  }

  bool is_recomputing() const override {
    return outer_ != nullptr && outer_->is_recomputing();
  }

  uint64_t RandomKey(absl::FunctionRef<uint64_t()> draw) override {
    return keys_.emplace_back(outer_key_source_ != nullptr
                                  ? outer_key_source_->RandomKey(draw)
                                  : draw());
  }

  uint32_t Save(const Tensor& value) override {
    types_and_shapes_.emplace_back(
        value.dtype(), Dims(value.shape().begin(), value.shape().end()));
    return types_and_shapes_.size() - 1;
  }

  // Moves the value out of `values_`. If it is not there, recomputes all the
  // values and keeps the others.
  absl::StatusOr<Tensor> Take(uint32_t index) override {
    if (const MutexLock lock(mutex_);
        index < values_.size() && values_[index]) {
      return *std::exchange(values_[index], std::nullopt);
    }
    auto values = CatchExceptions([&] { return Recompute(); });
    TANDEM_RETURN_IF_ERROR(
        Annotate(values.status(), "recomputing a checkpoint"));
    Tensor value = *std::exchange((*values)[index], std::nullopt);
    const MutexLock lock(mutex_);
    values_.swap(*values);
    return value;
  }

 private:
  // Makes the second call, and returns the values that it saved. Fails if
  // something that the function uses has been changed in place, or if the
  // values do not match those of the first call.
  absl::StatusOr<std::vector<std::optional<Tensor>>> Recompute() const {
    if (is_running_) {
      return FailedPrecondition("a pass cannot run inside its function");
    }
    for (const auto& [value, version] : watched_) {
      if (value.storage().version() == version) continue;
      return FailedPrecondition("a %s that it uses has been changed in place",
                                value.Describe());
    }
    const auto second_call = MakeRef<SecondCall>(keys_);
    const internal::Override<internal::Mode> scope(internal::mode,
                                                   {.stream = &stream_});
    Variables inputs;
    for (const SavedValue& input : inputs_) {
      TANDEM_RETURN_IF_ERROR(inputs.emplace_back(input.Load(nullptr)).status());
    }
    internal::mode.checkpoint = internal::mode.key_source = second_call.get();
    for (const Variable& result : function_(inputs)) {
      TANDEM_RETURN_IF_ERROR(result.status());
    }
    const std::vector<std::optional<Tensor>>& values = second_call->values;
    if (values.size() != types_and_shapes_.size()) {
      return FailedPrecondition("it saved %d values the first time, and now %d",
                                types_and_shapes_.size(), values.size());
    }
    for (size_t i = 0; i < values.size(); ++i) {
      const auto& [dtype, shape] = types_and_shapes_[i];
      if (values[i]->dtype() != dtype || values[i]->shape() != shape) {
        return FailedPrecondition("it saved %s%s the first time, and now %s",
                                  NameOf(dtype), ShapeToString(shape),
                                  values[i]->Describe());
      }
    }
    return values;
  }

  const CheckpointedFunction function_;
  std::vector<SavedValue> inputs_;
  Stream stream_;  // That of the StreamScope around the first call, if any.

  // What internal::Mode had around this call, or null. Valid only during Run.
  CheckpointCall* const outer_;
  CheckpointCall* const outer_key_source_;

  // The members from here to `watched_` change only during Run.
  bool is_running_ = false;
  std::vector<uint64_t> keys_;  // What RandomKey returned, in order.
  std::vector<std::pair<DType, Dims>> types_and_shapes_;  // By index.

  // The operands given to Watch, each with the version that it had then.
  std::vector<std::pair<Tensor, uint32_t>> watched_;

  Mutex mutex_;

  // The recomputed values, by index. Those that have been taken are nullopt.
  std::vector<std::optional<Tensor>> values_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

Variables Checkpoint(CheckpointedFunction function,
                     absl::Span<const Variable> inputs) {
  if (!function) {
    return {
        Variable::Failed(InvalidArgument("Checkpoint: there is no function"))};
  }
  // With no history to record, nothing would be saved anyway.
  if (!internal::mode.records) return function(inputs);
  return MakeRef<FirstCall>(std::move(function), inputs)->Run(inputs);
}

Variable Checkpoint(std::function<Variable(const Variable&)> function,
                    const Variable& input) {
  if (!function) return Checkpoint(CheckpointedFunction(), {})[0];
  return Checkpoint(
      [function = std::move(function)](absl::Span<const Variable> inputs) {
        return Variables{function(inputs[0])};
      },
      absl::MakeConstSpan(&input, 1))[0];
}

}  // namespace tandem::autograd
