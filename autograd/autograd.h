// Variables, the operations on them, and optimizers. docs/autograd.md is the
// manual.

#ifndef TANDEM_AUTOGRAD_AUTOGRAD_H_
#define TANDEM_AUTOGRAD_AUTOGRAD_H_

#include "tandem/autograd/backward.h"    // IWYU pragma: export
#include "tandem/autograd/checkpoint.h"  // IWYU pragma: export
#include "tandem/autograd/function.h"    // IWYU pragma: export
#include "tandem/autograd/grad_check.h"  // IWYU pragma: export
#include "tandem/autograd/matmul.h"      // IWYU pragma: export
#include "tandem/autograd/ops.h"         // IWYU pragma: export
#include "tandem/autograd/optimizers.h"  // IWYU pragma: export
#include "tandem/autograd/scopes.h"      // IWYU pragma: export
#include "tandem/autograd/variable.h"    // IWYU pragma: export

#endif  // TANDEM_AUTOGRAD_AUTOGRAD_H_
