// Differentiable operations of your own.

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

// One call of an operation, which may keep in its members whatever is not a
// tensor. Either method may throw.
//
// Both run in a StreamScope of `context.stream`, on which all that they are
// given is ready, and all that they return must be.
class Function {
 public:
  struct ForwardContext {
    const Stream stream;
    // What Backward needs: inputs, results or other values. They are checked
    // for changes, freed after the pass, and recomputed under Checkpoint.
    Variables saved;
  };

  struct BackwardContext {
    const Stream stream;
    const Variables saved;
    const std::vector<bool> needs;  // By input: whether its gradient is wanted.
    engine::Pass& pass;
  };

  // One for each input, of its shape, type and device. None stands for zeros.
  using InputGradients = std::vector<std::optional<Variable>>;

  virtual ~Function() = default;

  virtual std::string_view name() const = 0;
  virtual int num_results() const { return 1; }

  // It records no history. Inputs and results may have any type; only those of
  // float32 and float64 have gradients.
  virtual absl::StatusOr<Variables> Forward(
      ForwardContext& context, absl::Span<const Variable> inputs) = 0;

  // Is given a gradient for each result, zeros if none came. Passes on several
  // threads may call it at once.
  virtual absl::StatusOr<InputGradients> Backward(
      const BackwardContext& context,
      absl::Span<const Variable> gradients) const = 0;

  // Whether Backward is made of operations on Variables alone, and uses no
  // saved value but inputs and results. If not, a second derivative is an
  // error.
  virtual bool has_second_derivative() const { return false; }

  // Whether Backward talks to other processes. Those that do are run in the
  // reverse order of their calls, and even if no gradient came.
  virtual bool is_collective() const { return false; }

  // Is told of an error that keeps Forward from being called.
  virtual void OnSkipped(const absl::Status& /*error*/) {}
};

// Returns num_results() Variables, all with the error if there was one. Its
// stream is the one that an operation on its first input that is on a device
// would take.
Variables Call(std::unique_ptr<Function> function,
               absl::Span<const Variable> inputs);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_FUNCTION_H_
