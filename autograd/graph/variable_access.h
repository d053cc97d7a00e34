#ifndef TANDEM_AUTOGRAD_GRAPH_VARIABLE_ACCESS_H_
#define TANDEM_AUTOGRAD_GRAPH_VARIABLE_ACCESS_H_

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/graph/deferred_gradient.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Reaches the private state of a Variable for the rest of the library.
class VariableAccess {
 public:
  // Returns the node that accumulates a parameter's gradient, or null if
  // `variable` is not a parameter.
  static Leaf* LeafOf(const Variable& variable) {
    return variable.state().leaf;
  }

  // Returns an address that two Variables share only if IsSameAs is true.
  static const void* IdentityOf(const Variable& variable) {
    return variable.state_.get();
  }

  // Returns a Variable that stands for `gradient`. It is fit only to be given
  // to the engine.
  static Variable Defer(internal::DeferredGradient gradient);

  // Returns what `gradient` stands for if it came from Defer, or else null.
  static const internal::DeferredGradient* DeferredOf(
      const engine::Gradient& gradient) {
    return static_cast<const Variable::State&>(gradient).deferred.get();
  }

  // Returns whether the caller may overwrite the elements, because no other
  // handle, view or stream can see them.
  static bool IsWritable(const Variable& variable) {
    return variable.state_ && variable.state_->IsWritable();
  }

  // Returns whether writing to `variable` would invalidate its history.
  static bool IsGuarded(const Variable& variable) {
    return variable.state().is_guarded;
  }

  // Returns the status of `variable`, or an error if its elements have been
  // written since its history was recorded.
  static absl::Status CheckIntact(const Variable& variable);
};

// Fails unless each of `variables` is a parameter and none is listed twice.
absl::Status CheckParameters(absl::Span<const Variable> variables);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAPH_VARIABLE_ACCESS_H_
