// Backward passes over Variables. Backward adds gradients to the parameters,
// like torch.autograd.backward. Gradients returns them, like
// torch.autograd.grad.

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

// A value at which a pass starts, and its gradient, which must have the value's
// shape, type and device. If the value has one element, the gradient may be
// left out and is then 1.
struct Output {
  Variable value;
  std::optional<Variable> gradient;
};

struct BackwardOptions {
  // Whether the graph can be run again, like PyTorch's retain_graph. Otherwise
  // saved values are freed as the pass proceeds.
  bool keep_graph = false;

  // If this is not empty, only these parameters get gradients.
  Variables inputs;

  // The stream to order after the whole pass. If it is the CPU's stream, the
  // call blocks until the devices have finished. By default it is the stream on
  // which an operation on the first output would run.
  std::optional<Stream> stream;
};

// Adds the derivative of `loss`, which must have one element, to the grad() of
// every parameter that it depends on. After an error, some of the gradients may
// have been added and others not.
absl::Status Backward(const Variable& loss,
                      const BackwardOptions& options = {});

// Adds the derivatives of several outputs to the parameters' grad(), in one
// pass.
absl::Status Backward(absl::Span<const Output> outputs,
                      const BackwardOptions& options = {});

// Returns the pass that Backward would run, so that the caller can Start it in
// the background, Fail it or Cancel it. If an output carries an error, the pass
// reports that error when it is run.
absl::StatusOr<std::shared_ptr<engine::Pass>> PrepareBackward(
    absl::Span<const Output> outputs, const BackwardOptions& options = {});

struct GradientOptions {
  bool keep_graph = false;  // As in BackwardOptions.

  // Gives the gradients a history, so that they can be differentiated in turn.
  // It implies keep_graph.
  bool create_graph = false;

  // Returns zeros, instead of an error, for an input that no output depends on.
  bool allow_unused = false;

  std::optional<Stream> stream;  // As in BackwardOptions.
};

// Returns the gradients of `inputs`, which need not be parameters. Runs only
// the nodes that lead to them, and changes no grad(). The gradients that are
// returned may share memory with each other.
absl::StatusOr<Variables> Gradients(const Variable& loss,
                                    absl::Span<const Variable> inputs,
                                    const GradientOptions& options = {});
absl::StatusOr<Variables> Gradients(absl::Span<const Output> outputs,
                                    absl::Span<const Variable> inputs,
                                    const GradientOptions& options = {});

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_BACKWARD_H_
