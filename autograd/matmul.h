#ifndef TANDEM_AUTOGRAD_MATMUL_H_
#define TANDEM_AUTOGRAD_MATMUL_H_

#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// The matrix product, by NumPy's rules: dimensions before the last two are
// broadcast, and a vector is a row on the left or a column on the right.
// Otherwise it is as the operations of ops.h. Float32 uses oneDNN; float64 is
// much slower.
Variable MatMul(const Variable& a, const Variable& b);

// Caps the threads of the matrix products that the calling thread computes.
// Ranks that share a host should each take no more than their share of it.
void LimitMatMulThreads(int threads);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_MATMUL_H_
