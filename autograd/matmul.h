// The matrix product. It is apart from ops.h because it alone needs oneDNN.

#ifndef TANDEM_AUTOGRAD_MATMUL_H_
#define TANDEM_AUTOGRAD_MATMUL_H_

#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Returns the matrix product by NumPy's rules: the dimensions before the last
// two are broadcast, and a vector is a row on the left or a column on the
// right. The rules at the top of ops.h apply too. Float32 uses oneDNN; float64
// is much slower.
//
// A large product uses the threads of core/kernels/parallel.h: OMP_NUM_THREADS,
// or else the cores that the process's affinity and CPU quota allow.
Variable MatMul(const Variable& a, const Variable& b);

// Caps the number of threads in the matrix products and other kernels that the
// calling thread computes, as kernels::LimitThreads does. It can only lower the
// cap. Ranks that share a host should each take no more than their share of its
// cores.
void LimitMatMulThreads(int threads);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_MATMUL_H_
