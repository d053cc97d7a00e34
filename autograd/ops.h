// Differentiable operations. Operands are on the CPU and have one type, float32
// or float64; they may be strided.

#ifndef TANDEM_AUTOGRAD_OPS_H_
#define TANDEM_AUTOGRAD_OPS_H_

#include "tandem/autograd/variable.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// Elementwise, broadcasting by NumPy's rules.
Variable operator+(const Variable& a, const Variable& b);
Variable operator*(const Variable& a, const Variable& b);

Variable Relu(const Variable& x);

// The sum of all elements, with shape [].
Variable Sum(const Variable& x);

// [m, k] times [k, n], in float32.
Variable MatMul(const Variable& a, const Variable& b);

// The mean over the rows of `logits`, [rows, classes], of minus the log of the
// softmax at that row's label. `labels` is int64, [rows].
Variable CrossEntropy(const Variable& logits, const Tensor& labels);

// Caps the threads of the matrix products that the calling thread computes.
// Ranks that share a host should each take no more than their share of it.
void LimitMatMulThreads(int threads);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_H_
