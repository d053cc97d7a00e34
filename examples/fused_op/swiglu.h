#ifndef TANDEM_EXAMPLES_FUSED_OP_SWIGLU_H_
#define TANDEM_EXAMPLES_FUSED_OP_SWIGLU_H_

#include "tandem/autograd/variable.h"

namespace example {

// Returns Silu(gate) * x, the activation of Llama's perceptrons, for two
// operands of one shape. It makes one pass over memory in each direction, where
// the composed form makes two and three.
tandem::autograd::Variable SwiGlu(const tandem::autograd::Variable& gate,
                                  const tandem::autograd::Variable& x);

}  // namespace example

#endif  // TANDEM_EXAMPLES_FUSED_OP_SWIGLU_H_
