// Variables, the operations on them, and optimizers.

#ifndef TANDEM_AUTOGRAD_AUTOGRAD_H_
#define TANDEM_AUTOGRAD_AUTOGRAD_H_

#include "tandem/autograd/ops.h"       // IWYU pragma: export
#include "tandem/autograd/sgd.h"       // IWYU pragma: export
#include "tandem/autograd/variable.h"  // IWYU pragma: export

#endif  // TANDEM_AUTOGRAD_AUTOGRAD_H_
