// Differentiable operations, each with derivatives of every order.
//
// Operands are float32 or float64, of one type and on one device, and may be
// strided. A dimension counts from the end if it is negative. On a GPU only
// those marked "GPU" work, and the others give Unimplemented.

#ifndef TANDEM_AUTOGRAD_OPS_H_
#define TANDEM_AUTOGRAD_OPS_H_

#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// Elementwise, broadcasting by NumPy's rules. GPU: the first two, with no
// gradient for an operand that is broadcast.
Variable operator+(const Variable& a, const Variable& b);
Variable operator-(const Variable& a, const Variable& b);
Variable operator*(const Variable& a, const Variable& b);
Variable operator/(const Variable& a, const Variable& b);

// With a number. GPU: all but the last.
Variable operator-(const Variable& x);
Variable operator+(const Variable& a, double b);
Variable operator+(double a, const Variable& b);
Variable operator-(const Variable& a, double b);
Variable operator-(double a, const Variable& b);
Variable operator*(const Variable& a, double b);
Variable operator*(double a, const Variable& b);
Variable operator/(const Variable& a, double b);
Variable operator/(double a, const Variable& b);

Variable Exp(const Variable& x);
Variable Log(const Variable& x);
Variable Sqrt(const Variable& x);
Variable Pow(const Variable& x, double exponent);

Variable Relu(const Variable& x);
Variable Sigmoid(const Variable& x);
Variable Tanh(const Variable& x);
Variable Gelu(const Variable& x);  // The exact form, by the error function.
Variable Silu(const Variable& x);

// Of all elements, with shape [].
Variable Sum(const Variable& x);
Variable Mean(const Variable& x);

// Over `dims`, which stay with extent 1 if `keep_dims`.
Variable Sum(const Variable& x, absl::Span<const int> dims,
             bool keep_dims = false);
Variable Mean(const Variable& x, absl::Span<const int> dims,
              bool keep_dims = false);

Variable Softmax(const Variable& x, int dim = -1);
Variable LogSoftmax(const Variable& x, int dim = -1);

// The mean of minus the log of the softmax at each label. `logits` is [...,
// classes], and `labels` is int64 [...] on the CPU. A label equal to `ignored`
// does not count.
Variable CrossEntropy(const Variable& logits, const Tensor& labels,
                      std::optional<int64_t> ignored = {});

// The rows of `table`, [rows, width], that `indices` names. Those are int64 on
// the CPU, and the result has their shape and then width. Its gradient is
// dense.
Variable Embedding(const Variable& table, const Tensor& indices);

// These four share their operand's memory; Reshape only if it is contiguous.
// One extent given to Reshape may be -1. GPU: all, but for Expand's gradient.
Variable Reshape(const Variable& x, absl::Span<const int64_t> shape);
Variable Transpose(const Variable& x, int dim_a = -2, int dim_b = -1);
Variable Slice(const Variable& x, int dim, int64_t begin, int64_t end);
Variable Expand(const Variable& x, absl::Span<const int64_t> shape);

// GPU.
Variable Concatenate(absl::Span<const Variable> parts, int dim);

// A copy in that allocator's memory, on whatever device. Leaving a device waits
// for it. GPU.
Variable CopyTo(const Variable& x, const Allocator& allocator);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_H_
