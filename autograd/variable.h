#ifndef TANDEM_AUTOGRAD_VARIABLE_H_
#define TANDEM_AUTOGRAD_VARIABLE_H_

#include <cstdint>
#include <functional>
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

// A tensor, and the history from which its gradients are computed.
//
// An operation that fails yields a Variable which carries the error through all
// later operations to Backward, so that model code needs no checks.
//
// Results and gradients take their memory from the allocator of an operand. On
// a device they are ready on the stream of that memory, storage().stream().
//
// A copyable, thread-safe handle.
class Variable {
 public:
  // A value that needs no gradient.
  static Variable Constant(Tensor value);

  // A float32 or float64 value whose gradient Backward adds to grad(). The name
  // is for errors and pictures.
  static Variable Parameter(Tensor value, std::string_view name = {});

  // The result of an operation, with the edge to its backward step.
  static Variable Computed(Tensor value, engine::Edge edge);

  // The result of an operation that failed.
  static Variable Failed(absl::Status error, engine::Edge edge = {});

  // Has an error, until something is assigned to it.
  Variable() = default;

  // The first error on the way to this value.
  absl::Status status() const { return state().status; }

  // Empty if status() is an error. After writing it through data(), call
  // MarkChanged.
  const Tensor& value() const { return state().value; }
  absl::Span<const int64_t> shape() const { return value().shape(); }

  bool requires_grad() const { return static_cast<bool>(edge().node); }
  const engine::Edge& edge() const { return state().edge; }

  // The same elements, with no history.
  Variable Detach() const;

  // A parameter's gradient, summed over the passes since ClearGrad. Later
  // passes may change its elements.
  std::optional<Tensor> grad() const;
  void ClearGrad() const;

  // Each pass that computes this value's gradient gives it to `hook`, and goes
  // on with what that returns. Returns an id for RemoveHook.
  absl::StatusOr<int> OnGradient(
      std::function<Variable(const Variable& gradient)> hook) const;

  // For a parameter: `hook` runs each time that a pass has added to grad().
  absl::StatusOr<int> OnAccumulated(std::function<absl::Status()> hook) const;

  void RemoveHook(int id) const;

  // For nodes of your own: between Variables, a gradient is a Variable.
  static Variable FromGradient(Ref<engine::Gradient> gradient) {
    return Variable(Ref<State>::Adopt(static_cast<State*>(gradient.release())));
  }
  Ref<engine::Gradient> ToGradient() && { return std::move(state_); }

  // Whether these are handles to one Variable.
  bool IsSameAs(const Variable& other) const { return state_ == other.state_; }

 private:
  friend class Operation;
  friend class VariableAccess;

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

    bool IsWritable() const {
      return IsUnique() && !edge.node && value.storage().is_unique() &&
             value.is_contiguous();
    }
    bool IsIntact() const {
      return status.ok() &&
             (!is_guarded || version == value.storage().version());
    }

    // A parameter may be written, and its views follow it. Other tracked values
    // would no longer be what their history says.
    bool is_guarded = false;
    uint32_t version = 0;
    absl::Status status;
    Tensor value;
    engine::Edge edge;
    Leaf* leaf = nullptr;  // Held by `edge`.
  };

  explicit Variable(Ref<State> state) : state_(std::move(state)) {}

  static const State& Unassigned();
  const State& state() const { return state_ ? *state_ : Unassigned(); }

  Ref<State> state_;
};
using Variables = std::vector<Variable>;

// The history of `variables`, in Graphviz's DOT language.
std::string ToGraphviz(absl::Span<const Variable> variables);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_VARIABLE_H_
