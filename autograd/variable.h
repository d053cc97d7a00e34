#ifndef TANDEM_AUTOGRAD_VARIABLE_H_
#define TANDEM_AUTOGRAD_VARIABLE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/engine/node.h"
#include "tandem/core/ref.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

class Leaf;
class Operation;
namespace internal {
class DeferredGradient;
}  // namespace internal

// A tensor, and the history from which its gradients are computed: the graph of
// the operations that led to it.
//
// An operation that fails returns a Variable that carries the error through all
// later operations to Backward, so model code needs no checks.
//
// Results and gradients take their memory from the allocator of an operand. On
// a device they are ready on the stream of that memory,
// value().storage().stream().
//
// A copyable, thread-safe handle.
class Variable {
 public:
  // Returns a Variable that needs no gradient.
  static Variable Constant(Tensor value);

  // Returns a trainable Variable, to whose grad() Backward adds. `value` must
  // be float32 or float64, and writable. `name` appears in error messages and
  // in ToGraphviz.
  static Variable Parameter(Tensor value, std::string_view name = {});

  // Returns the result of an operation, given the edge to that operation's
  // node.
  static Variable Computed(Tensor value, engine::Edge edge);

  // Returns the result of an operation that failed with `error`.
  static Variable Failed(absl::Status error, engine::Edge edge = {});

  // Makes a Variable whose status() is an error until another is assigned to
  // it.
  Variable() = default;

  // Returns the first error, in time, among the operations that led to this
  // value.
  absl::Status status() const { return state().status; }

  // Returns the tensor. If status() is an error, the tensor has the shape [0],
  // but its data() still points to one NaN, for code that prints a loss. After
  // writing its elements through data(), call Tensor::MarkChanged.
  const Tensor& value() const { return state().value; }

  // Returns the shape of value(). If status() is an error, it instead returns
  // [1, 64, 64, 64, 1, ..., 1, 64], which has 64 dimensions and is in static
  // storage. Model code can thus index the shape, split a width among up to 64
  // heads and divide by the result, without a check. An error that those
  // extents cause does not hide this one in any result that depends on this
  // Variable.
  absl::Span<const int64_t> shape() const {
    return state().status.ok() ? value().shape() : FailedShape();
  }

  bool requires_grad() const { return static_cast<bool>(edge().node); }
  const engine::Edge& edge() const { return state().edge; }

  // Returns a constant that shares this value's memory.
  Variable Detach() const;

  // Returns a parameter's gradient, summed over the passes since ClearGrad, or
  // nullopt if there is none or this is not a parameter. Later passes may
  // change the elements of the tensor that is returned.
  std::optional<Tensor> grad() const;

  // Drops a parameter's gradient, so that grad() returns nullopt.
  void ClearGrad() const;

  // Adds a hook that receives this value's gradient in each pass that computes
  // it. The pass continues with the gradient that the hook returns. Returns an
  // id for RemoveHook.
  absl::StatusOr<int> OnGradient(
      std::function<Variable(const Variable& gradient)> hook) const;

  // Adds a hook to a parameter, which runs each time that a pass has added to
  // grad(). Returns an id for RemoveHook.
  absl::StatusOr<int> OnAccumulated(std::function<absl::Status()> hook) const;

  void RemoveHook(int id) const;

  // FromGradient and ToGradient convert between a Variable and the engine's
  // opaque gradient, for those who write their own engine::Node. In a graph of
  // Variables, every gradient is a Variable.
  static Variable FromGradient(Ref<engine::Gradient> gradient) {
    Variable variable(
        Ref<State>::Adopt(static_cast<State*>(gradient.release())));
    if (variable.state_ && variable.state_->deferred) variable.Evaluate();
    return variable;
  }
  Ref<engine::Gradient> ToGradient() && { return std::move(state_); }

  // Returns whether `other` is a handle to the same Variable as this one.
  bool IsSameAs(const Variable& other) const { return state_ == other.state_; }

 private:
  friend class FirstError;
  friend class Operation;
  friend class VariableAccess;

  // What the handles to one Variable share. It is an engine::Gradient, so that
  // a Variable can pass through the engine with no further allocation.
  struct State final : engine::Gradient {
    State() = default;
    State(Tensor&& tensor, engine::Edge&& history)
        : is_guarded(static_cast<bool>(history.node)),
          version(tensor.storage().version()),
          value(std::move(tensor)),
          edge(std::move(history)) {}

    absl::StatusOr<Ref<Gradient>> Plus(Ref<Gradient> other,
                                       const Stream& stream) override;
    void RecordStream(const Stream& stream) const override {
      value.RecordStream(stream);
    }
    absl::StatusOr<bool> HasNan(const Stream& stream) const override;

    // Returns whether the elements may be overwritten: they are contiguous,
    // have no history, and are visible to no other handle, view or stream.
    bool IsWritable() const {
      return IsUnique() && !edge.node && value.storage().is_unique() &&
             value.is_contiguous();
    }

    // Returns whether there is no error and, if the value is guarded, it has
    // not been written since it was computed.
    bool IsIntact() const {
      return status.ok() &&
             (!is_guarded || version == value.storage().version());
    }

    // Whether writing the elements would make them disagree with their history.
    // True for computed values that have a history. False for constants, for
    // parameters, which optimizers write, and for views of parameters.
    bool is_guarded = false;
    uint32_t version = 0;  // The storage's version when this was made.
    absl::Status status;
    // Orders errors by when they arose: the lower number is the older error.
    uint64_t error_order = 0;
    Tensor value;
    engine::Edge edge;
    Leaf* leaf = nullptr;  // Only for a parameter. Owned by `edge`.
    // Set only in a gradient that has not been computed yet, whose `value` is
    // empty: see graph/deferred_gradient.h.
    std::shared_ptr<internal::DeferredGradient> deferred;
  };

  explicit Variable(Ref<State> state) : state_(std::move(state)) {}

  // Replaces a deferred gradient with its value, or with an error.
  void Evaluate();

  // Returns the state that stands in for a null `state_`: an error.
  static const State& Unassigned();

  // Returns the shape() of every Variable that carries an error.
  static absl::Span<const int64_t> FailedShape();

  const State& state() const { return state_ ? *state_ : Unassigned(); }

  Ref<State> state_;
};
using Variables = std::vector<Variable>;

// Returns the history of `variables` in Graphviz's DOT language.
std::string ToGraphviz(absl::Span<const Variable> variables);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_VARIABLE_H_
