// Includes single-process autograd: Variables, the operations on them, backward
// passes and optimizers. nn.h adds the layers of a neural network. See
// docs/guides/autograd.md.

#ifndef TANDEM_AUTOGRAD_AUTOGRAD_H_
#define TANDEM_AUTOGRAD_AUTOGRAD_H_

#include "tandem/autograd/backward.h"    // IWYU pragma: export
#include "tandem/autograd/checkpoint.h"  // IWYU pragma: export
#include "tandem/autograd/function.h"    // IWYU pragma: export
#include "tandem/autograd/fused.h"       // IWYU pragma: export
#include "tandem/autograd/grad_check.h"  // IWYU pragma: export
#include "tandem/autograd/matmul.h"      // IWYU pragma: export
#include "tandem/autograd/ops.h"         // IWYU pragma: export
#include "tandem/autograd/optimizers.h"  // IWYU pragma: export
#include "tandem/autograd/scopes.h"      // IWYU pragma: export
#include "tandem/autograd/variable.h"    // IWYU pragma: export

#endif  // TANDEM_AUTOGRAD_AUTOGRAD_H_
