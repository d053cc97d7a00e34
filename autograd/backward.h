// Backward passes over Variables.

#ifndef TANDEM_AUTOGRAD_BACKWARD_H_
#define TANDEM_AUTOGRAD_BACKWARD_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/engine/engine.h"  // IWYU pragma: export
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Where a pass starts. The gradient has the value's shape, type and device; if
// the value has one element, it is 1 by default.
struct Output {
  Variable value;
  std::optional<Variable> gradient;
};

struct BackwardOptions {
  // Whether the graph can be run again. Otherwise saved values are freed as the
  // pass goes.
  bool keep_graph = false;

  // If there are any, only these parameters get gradients.
  Variables inputs;

  // It is ordered after the whole pass; the CPU's stream by blocking. By
  // default it is where an operation on the first output would go.
  std::optional<Stream> stream;
};

// Adds the derivative of `loss`, which has one element, to the gradient of
// every parameter that it depends on. After an error, some may have been added
// to.
absl::Status Backward(const Variable& loss,
                      const BackwardOptions& options = {});

// The same for several outputs, whose derivatives are summed.
absl::Status Backward(absl::Span<const Output> outputs,
                      const BackwardOptions& options = {});

// The pass that Backward would run, for you to Start, Fail or Cancel. An
// output's error shows when it is run.
absl::StatusOr<std::shared_ptr<engine::Pass>> PrepareBackward(
    absl::Span<const Output> outputs, const BackwardOptions& options = {});

struct GradientOptions {
  bool keep_graph = false;

  // Gives the gradients a history, so that they can be differentiated. It keeps
  // the graph.
  bool create_graph = false;

  // An input that the outputs do not depend on gets zeros, and is no error.
  bool allow_unused = false;

  std::optional<Stream> stream;  // As in BackwardOptions.
};

// The gradients of `inputs`, which need not be parameters. It runs only what
// leads to them, and changes no grad(). They may share memory with each other.
absl::StatusOr<Variables> Gradients(const Variable& loss,
                                    absl::Span<const Variable> inputs,
                                    const GradientOptions& options = {});
absl::StatusOr<Variables> Gradients(absl::Span<const Output> outputs,
                                    absl::Span<const Variable> inputs,
                                    const GradientOptions& options = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_BACKWARD_H_
