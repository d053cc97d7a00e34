// User-defined differentiable operations, like torch.autograd.Function.
// docs/guides/autograd.md has an example.

#ifndef TANDEM_AUTOGRAD_FUNCTION_H_
#define TANDEM_AUTOGRAD_FUNCTION_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// One call of a user-defined operation. Subclass it, and pass a new instance to
// Call each time. Forward may keep anything but tensors in members for Backward
// to use; tensors go in ForwardContext::saved. Either method may throw.
//
// Both methods run in a StreamScope of `context.stream`. All the values that
// they receive are ready on that stream, and all that they return must be.
class Function {
 public:
  struct ForwardContext {
    const Stream stream;
    // Forward puts here the inputs, results or other values that Backward
    // needs. They are checked for changes in place, freed after the pass, and
    // recomputed under Checkpoint.
    Variables saved;
  };

  struct BackwardContext {
    const Stream stream;
    const Variables saved;          // What Forward saved, in the same order.
    const std::vector<bool> needs;  // Whether each input needs a gradient.
    engine::Pass& pass;
  };

  // One gradient for each input, with that input's shape, type and device.
  // nullopt stands for zeros.
  using InputGradients = std::vector<std::optional<Variable>>;

  virtual ~Function() = default;

  // Returns the operation's name, for error messages and ToGraphviz.
  virtual std::string_view name() const = 0;

  virtual int num_results() const { return 1; }

  // Computes num_results() results. Operations inside it record no history.
  // Inputs and results may have any type, but only float32 and float64 ones
  // have gradients.
  virtual absl::StatusOr<Variables> Forward(
      ForwardContext& context, absl::Span<const Variable> inputs) = 0;

  // Computes the inputs' gradients from `gradients`, which has one for each
  // result: zeros for a result that received none. Passes on several threads
  // may call it at once.
  virtual absl::StatusOr<InputGradients> Backward(
      const BackwardContext& context,
      absl::Span<const Variable> gradients) const = 0;

  // Returns whether Backward can be differentiated: it consists only of
  // operations on Variables, and uses no saved values but inputs and results.
  // If not, taking a second derivative is an error.
  virtual bool has_second_derivative() const { return false; }

  // Returns whether Backward communicates with other processes. A pass runs
  // such functions in the reverse order of their calls, and even if no gradient
  // reached them, so that all the processes stay in step.
  virtual bool is_collective() const { return false; }

  // Is called instead of Forward if an input carries an error or has been
  // changed in place. A collective can use it to tell its peers not to wait.
  virtual void OnSkipped(const absl::Status& /*error*/) {}
};

// Runs `function` on `inputs` and records it in the history. Returns
// num_results() Variables, all of which carry the error if there was one.
//
// The function runs on the device of its first input that is not on the CPU:
// on the current StreamScope's stream if that belongs to the device, and
// otherwise on that input's stream. With no such input, it runs on the CPU.
Variables Call(std::unique_ptr<Function> function,
               absl::Span<const Variable> inputs);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_FUNCTION_H_
