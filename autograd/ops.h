// Differentiable operations, each with derivatives of every order.
//
// Operands must be float32 or float64, of one type and on one device, and may
// be strided. A negative dimension counts from the end. An operation works on a
// GPU only if its comment says so; the others give Unimplemented there.
//
// nn.h has the layers of a neural network. To define an operation of your own,
// see fused.h and function.h.

#ifndef TANDEM_AUTOGRAD_OPS_H_
#define TANDEM_AUTOGRAD_OPS_H_

#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// Elementwise arithmetic, which broadcasts by NumPy's rules. + and - work on a
// GPU, except for the gradient of an operand that is broadcast.
Variable operator+(const Variable& a, const Variable& b);
Variable operator-(const Variable& a, const Variable& b);
Variable operator*(const Variable& a, const Variable& b);
Variable operator/(const Variable& a, const Variable& b);

// Negation, and arithmetic with a number. All work on a GPU, except for a
// number divided by a Variable.
Variable operator-(const Variable& x);
Variable operator+(const Variable& a, double b);
Variable operator+(double a, const Variable& b);
Variable operator-(const Variable& a, double b);
Variable operator-(double a, const Variable& b);
Variable operator*(const Variable& a, double b);
Variable operator*(double a, const Variable& b);
Variable operator/(const Variable& a, double b);
Variable operator/(double a, const Variable& b);

// Elementwise mathematical functions.
Variable Exp(const Variable& x);
Variable Log(const Variable& x);
Variable Sqrt(const Variable& x);
Variable Pow(const Variable& x, double exponent);

// Elementwise activation functions.
Variable Relu(const Variable& x);
Variable Sigmoid(const Variable& x);
Variable Tanh(const Variable& x);
Variable Gelu(const Variable& x);  // The exact form, by the error function.
Variable Silu(const Variable& x);

// Sum and Mean of all the elements. The result has the shape [].
Variable Sum(const Variable& x);
Variable Mean(const Variable& x);

// Sum and Mean over `dims`. Those dimensions are dropped or, if `keep_dims` is
// set, kept with extent 1.
Variable Sum(const Variable& x, absl::Span<const int> dims,
             bool keep_dims = false);
Variable Mean(const Variable& x, absl::Span<const int> dims,
              bool keep_dims = false);

Variable Softmax(const Variable& x, int dim = -1);
Variable LogSoftmax(const Variable& x, int dim = -1);

// Returns the mean over the labels of -log(softmax(logits)[label]). `logits` is
// [..., classes], and `labels` is int64 [...] on the CPU. Labels that equal
// `ignored` are left out of the mean, and their rows get a gradient of zero
// whatever they hold.
Variable CrossEntropy(const Variable& logits, const Tensor& labels,
                      std::optional<int64_t> ignored = {});

// Returns the rows of `table`, which is [rows, width], that `indices` selects.
// `indices` is int64 [...] on the CPU, and the result is [..., width]. On the
// CPU, the backward step adds only those rows to the table's gradient.
Variable Embedding(const Variable& table, const Tensor& indices);

// Reshape, Transpose, Slice and Expand return views that share the memory of
// `x`, except that Reshape copies an `x` that is not contiguous. One extent
// given to Reshape may be -1, and is then inferred. All four work on a GPU,
// except for the gradient of Expand.
Variable Reshape(const Variable& x, absl::Span<const int64_t> shape);
Variable Transpose(const Variable& x, int dim_a = -2, int dim_b = -1);
Variable Slice(const Variable& x, int dim, int64_t begin, int64_t end);
Variable Expand(const Variable& x, absl::Span<const int64_t> shape);

// Joins `parts` along `dim`. Works on a GPU.
Variable Concatenate(absl::Span<const Variable> parts, int dim);

// Copies `x` into the memory of `allocator`, which may be on another device. A
// copy that leaves a device blocks until it is done. Works on a GPU.
Variable CopyTo(const Variable& x, const Allocator& allocator);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_H_
