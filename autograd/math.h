// Arithmetic on tensors, with no history. Results come from the allocator of
// the first operand that has one.
//
// Operands have passed CheckOperand, and those of one call have one type.

#ifndef TANDEM_AUTOGRAD_MATH_H_
#define TANDEM_AUTOGRAD_MATH_H_

#include <cstdint>
#include <initializer_list>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::math {

// Accepts float32 and float64 on the CPU.
absl::Status CheckOperand(const Tensor& tensor);

// Calls `visit(std::type_identity<T>())` with an operand's element type.
template <typename F>
auto VisitReal(const Tensor& operand, F visit) {
  if (operand.dtype() == DType::kFloat32) {
    return visit(std::type_identity<float>());
  }
  return visit(std::type_identity<double>());
}

// Room for the result of an operation on `operands`.
absl::StatusOr<Tensor> NewResult(absl::Span<const int64_t> shape,
                                 std::initializer_list<const Tensor*> operands);

absl::StatusOr<Tensor> OnesLike(const Tensor& tensor);
void Fill(double value, const Tensor& out);

// y += scale * x, for tensors of one shape.
void AddScaled(double scale, const Tensor& x, const Tensor& y);

// These broadcast their operands against each other.
absl::StatusOr<Tensor> Add(const Tensor& a, const Tensor& b);
absl::StatusOr<Tensor> Multiply(const Tensor& a, const Tensor& b);

// Undoes broadcasting: sums over the dimensions in which `shape` was stretched.
// Returns `tensor` itself if there are none.
absl::StatusOr<Tensor> SumTo(const Tensor& tensor,
                             absl::Span<const int64_t> shape);

// `x` where `gate` is positive or NaN, and zero elsewhere. They have one shape.
absl::StatusOr<Tensor> Gate(const Tensor& gate, const Tensor& x);

}  // namespace tandem::autograd::math

#endif  // TANDEM_AUTOGRAD_MATH_H_
