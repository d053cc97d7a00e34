#include "tandem/autograd/math.h"

#include <algorithm>
#include <array>

#include "tandem/core/kernels/elementwise.h"
#include "tandem/core/kernels/reduce.h"
#include "tandem/core/rows.h"
#include "tandem/core/status.h"

namespace tandem::autograd::math {
namespace {

absl::StatusOr<Dims> BroadcastShape(const Tensor& a, const Tensor& b) {
  Dims shape(std::max(a.ndim(), b.ndim()), 1);
  for (const Tensor* operand : {&a, &b}) {
    int64_t* extent = shape.data() + (shape.size() - operand->ndim());
    for (const int64_t own : operand->shape()) {
      if (own != 1 && *extent != 1 && own != *extent) {
        return InvalidArgument("%s and %s do not broadcast to one shape",
                               a.Describe(), b.Describe());
      }
      if (own != 1) *extent = own;
      ++extent;
    }
  }
  return shape;
}

// `op` is sum or product.
absl::StatusOr<Tensor> Combine(ReduceOp op, const Tensor& a, const Tensor& b) {
  TANDEM_ASSIGN_OR_RETURN(const Dims shape, BroadcastShape(a, b));
  TANDEM_ASSIGN_OR_RETURN(const Tensor left, a.Expand(shape));
  TANDEM_ASSIGN_OR_RETURN(const Tensor right, b.Expand(shape));
  TANDEM_ASSIGN_OR_RETURN(Tensor result, NewResult(shape, {&a, &b}));
  VisitReal(result, [&]<typename T>(std::type_identity<T>) {
    ForEachRow<T, 3>(
        {&result, &left, &right}, [op](const auto& rows, int64_t length) {
          const auto& [out, x, y] = rows;
          if (x.stride == 1 && y.stride == 1) {
            kernels::Reduce(DTypeOf<T>(), op, {x.data, y.data},
                            {static_cast<void*>(out.data)}, length);
          } else {
            for (int64_t i = 0; i < length; ++i) {
              out[i] = op == ReduceOp::kSum ? x[i] + y[i] : x[i] * y[i];
            }
          }
        });
  });
  return result;
}

}  // namespace

absl::Status CheckOperand(const Tensor& tensor) {
  if (tensor.dtype() != DType::kFloat32 && tensor.dtype() != DType::kFloat64) {
    return InvalidArgument("%s is neither float32 nor float64",
                           tensor.Describe());
  }
  if (!tensor.storage().is_cpu()) {
    return Unimplemented("this %s is on %s, and only the CPU is supported",
                         tensor.Describe(),
                         tensor.storage().stream().device().name());
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> NewResult(
    absl::Span<const int64_t> shape,
    std::initializer_list<const Tensor*> operands) {
  Allocator allocator;
  for (const Tensor* operand : operands) {
    if (allocator == Allocator()) allocator = operand->storage().allocator();
  }
  return Tensor::Empty(shape, (*operands.begin())->dtype(), allocator);
}

absl::StatusOr<Tensor> OnesLike(const Tensor& tensor) {
  TANDEM_ASSIGN_OR_RETURN(Tensor ones, NewResult(tensor.shape(), {&tensor}));
  Fill(1, ones);
  return ones;
}

void Fill(double value, const Tensor& out) {
  VisitReal(out, [&]<typename T>(std::type_identity<T>) {
    ForEachRow<T, 1>({&out}, [value](const auto& rows, int64_t length) {
      for (int64_t i = 0; i < length; ++i) rows[0][i] = static_cast<T>(value);
    });
  });
}

// SumTo also gives it a `y` that repeats its elements, to collect sums in them.
void AddScaled(double scale, const Tensor& x, const Tensor& y) {
  VisitReal(y, [&]<typename T>(std::type_identity<T>) {
    ForEachRow<T, 2>({&x, &y}, [scale](const auto& rows, int64_t length) {
      const auto& [from, to] = rows;
      if (from.stride == 1 && to.stride == 1) {
        kernels::AddScaled(static_cast<T>(scale), from.data, to.data, length);
      } else if (to.stride == 0) {
        double total = 0;  // A long sum in float32 would lose its small terms.
        for (int64_t i = 0; i < length; ++i) total += from[i];
        to[0] += static_cast<T>(scale * total);
      } else {
        for (int64_t i = 0; i < length; ++i) {
          to[i] += static_cast<T>(scale) * from[i];
        }
      }
    });
  });
}

absl::StatusOr<Tensor> Add(const Tensor& a, const Tensor& b) {
  return Combine(ReduceOp::kSum, a, b);
}

absl::StatusOr<Tensor> Multiply(const Tensor& a, const Tensor& b) {
  return Combine(ReduceOp::kProduct, a, b);
}

absl::StatusOr<Tensor> SumTo(const Tensor& tensor,
                             absl::Span<const int64_t> shape) {
  if (tensor.shape() == shape) return tensor;
  TANDEM_ASSIGN_OR_RETURN(Tensor sums, NewResult(shape, {&tensor}));
  TANDEM_ASSIGN_OR_RETURN(const Tensor stretched, sums.Expand(tensor.shape()));
  Fill(0, sums);
  AddScaled(1, tensor, stretched);
  return sums;
}

absl::StatusOr<Tensor> Gate(const Tensor& gate, const Tensor& x) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor dense_gate, gate.Contiguous());
  TANDEM_ASSIGN_OR_RETURN(const Tensor dense_x, x.Contiguous());
  TANDEM_ASSIGN_OR_RETURN(Tensor result, NewResult(x.shape(), {&x, &gate}));
  VisitReal(x, [&]<typename T>(std::type_identity<T>) {
    kernels::Gate(dense_gate.data<T>(), dense_x.data<T>(), result.data<T>(),
                  result.numel());
  });
  return result;
}

}  // namespace tandem::autograd::math
