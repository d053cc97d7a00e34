#ifndef TANDEM_AUTOGRAD_VARIABLE_H_
#define TANDEM_AUTOGRAD_VARIABLE_H_

#include <optional>

#include "absl/status/status.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/core/ref.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

class Leaf;

// A tensor, and the history from which its gradients are computed.
//
// An operation that fails yields a Variable which carries the error through all
// later operations to Backward, so that model code needs no checks.
//
// Results and gradients take their memory from the allocator of an operand.
//
// A copyable, thread-safe handle.
class Variable {
 public:
  // A value that needs no gradient.
  static Variable Constant(Tensor value);

  // A float32 or float64 value whose gradient Backward adds to grad().
  static Variable Parameter(Tensor value);

  // The result of an operation, with the edge to its backward step.
  static Variable Computed(Tensor value, engine::Edge edge);

  // The result of an operation that failed.
  static Variable Failed(absl::Status error);

  // Has an error, until something is assigned to it.
  Variable();

  // The first error on the way to this value.
  absl::Status status() const { return state_->status; }

  // Empty if status() is an error.
  const Tensor& value() const { return state_->value; }

  bool requires_grad() const { return static_cast<bool>(edge().node); }
  const engine::Edge& edge() const { return state_->edge; }

  // A parameter's gradient, summed over the passes since ClearGrad. Later
  // passes may change its elements.
  std::optional<Tensor> grad() const;
  void ClearGrad() const;

  // Null unless this is a parameter. For Tandem's own components.
  Leaf* leaf() const { return state_->leaf; }

 private:
  struct State : RefCounted {
    absl::Status status;
    Tensor value;
    engine::Edge edge;
    Leaf* leaf = nullptr;  // Held by `edge`.
  };

  explicit Variable(Ref<State> state) : state_(std::move(state)) {}

  Ref<State> state_;
};

// Fails unless each of `variables` is a parameter, and none is listed twice.
absl::Status CheckParameters(absl::Span<const Variable> variables);

using engine::BackwardOptions;

// Adds the derivative of `loss`, which has one element, to the gradient of
// every parameter that it depends on. After an error, some may have been added
// to.
absl::Status Backward(const Variable& loss,
                      const BackwardOptions& options = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_VARIABLE_H_
