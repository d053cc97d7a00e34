// Activation checkpointing: saves memory by recomputing values during the
// backward pass, like torch.utils.checkpoint.

#ifndef TANDEM_AUTOGRAD_CHECKPOINT_H_
#define TANDEM_AUTOGRAD_CHECKPOINT_H_

#include <functional>

#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Returns `function(inputs)` with its usual history, but drops the values that
// its operations would save for the backward pass. A pass that needs them calls
// `function` a second time.
//
// `function` must do the same both times, so draw any random numbers from an
// nn::Generator, which repeats them, and keep alive whatever it refers to. It
// may use parameters that are not among its inputs, and may call Checkpoint
// itself. It may not run a backward pass over its own operations. The
// parameters and constants that it uses are kept alive, and changing one before
// the second call is an error.
Variables Checkpoint(
    std::function<Variables(absl::Span<const Variable>)> function,
    absl::Span<const Variable> inputs);

// Checkpoints a function of one input and one result.
Variable Checkpoint(std::function<Variable(const Variable&)> function,
                    const Variable& input);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_CHECKPOINT_H_
