// Recomputation, which trades time for memory.

#ifndef TANDEM_AUTOGRAD_CHECKPOINT_H_
#define TANDEM_AUTOGRAD_CHECKPOINT_H_

#include <functional>

#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Returns `function(inputs)`, with its usual history. But what its operations
// would save is dropped, and a backward pass calls it again to get that.
//
// It must do the same both times, so give it any random numbers as inputs, and
// keep alive what it refers to. It may use parameters that are not among its
// inputs, and may nest. It may not run a backward pass over its own operations.
// The parameters and constants that it uses are held, and a change to one
// before the second call is an error.
Variables Checkpoint(
    std::function<Variables(absl::Span<const Variable>)> function,
    absl::Span<const Variable> inputs);

// The same, for one input and one result.
Variable Checkpoint(std::function<Variable(const Variable&)> function,
                    const Variable& input);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_CHECKPOINT_H_
