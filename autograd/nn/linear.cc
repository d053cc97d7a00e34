// Linear of autograd/nn.h.

#include <algorithm>

#include "tandem/autograd/nn.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/autograd/ops/gemm.h"
#include "tandem/autograd/ops/sgemm.h"

namespace tandem::autograd::nn {
namespace {

// Sets out = x * weight + bias. The product is added to rows that already hold
// the bias, so the result is not read a second time.
absl::Status AffineKernel(const Tensor& out, const Tensor& x,
                          const Tensor& weight, const Tensor& bias) {
  const auto result = Matrix<float>::Of(out);
  kernels::ParallelFor(result.rows, kernels::GrainFor(result.columns),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; ++row) {
                           std::copy_n(bias.data<float>(), result.columns,
                                       result.Row(row));
                         }
                       });
  return Sgemm(result, Matrix<float>::Of(x), Matrix<float>::Of(weight),
               {.accumulate = true});
}

// Returns x * weight + bias. `weight` is [in, out], and `bias` may be null.
absl::StatusOr<Tensor> Affine(const OpContext& op_context, const Tensor& x,
                              const Tensor& weight, const Tensor* bias) {
  if (bias == nullptr) return Gemm(op_context, x, weight);
  TANDEM_ASSIGN_OR_RETURN(const Tensor left, WithUsableLayout(op_context, x));
  TANDEM_ASSIGN_OR_RETURN(const Tensor right,
                          WithUsableLayout(op_context, weight));
  TANDEM_ASSIGN_OR_RETURN(const Tensor row, op_context.Contiguous(*bias));
  TANDEM_ASSIGN_OR_RETURN(
      Tensor result, op_context.New({x.shape()[0], row.numel()}, x.dtype()));
  TANDEM_RETURN_IF_ERROR(
      RunOnHost(op_context.stream, AffineKernel, result, left, right, row));
  return result;
}

// Implements Linear for a float32 matrix `x`, where no operand is empty.
// `operands` are `x`, the weight and any bias.
Variable LinearOfMatrix(absl::Span<const Variable* const> operands,
                        bool is_out_by_in) {
  const Variable& x = *operands[0];
  const Variable& weight = *operands[1];
  return Operation("Linear", operands)
      .Run(
          [&](const OpContext& op_context) {
            return Affine(
                op_context, x.value(),
                is_out_by_in ? *weight.value().Transpose(0, 1) : weight.value(),
                operands.size() > 2 ? &operands[2]->value() : nullptr);
          },
          [is_out_by_in, of_weight = FactorGradient(weight, x)](
              int operand, const Variable& g, const Variable& in,
              const Variable& w) {
            if (operand == 0) return MatMul(g, is_out_by_in ? w : Transpose(w));
            if (operand == 2) return SumTo("Linear", g, {g.shape().back()});
            return is_out_by_in ? of_weight.TimesOther(Transpose(g), in)
                                : of_weight.OtherTimes(Transpose(in), g);
          },
          weight.requires_grad() ? &x : nullptr,
          x.requires_grad() ? &weight : nullptr);
}

}  // namespace

Variable Linear(const Variable& x, const Variable& weight,
                const std::optional<Variable>& bias, WeightLayout layout) {
  absl::InlinedVector<const Variable*, 4> operands = {&x, &weight};
  if (bias) operands.push_back(&*bias);
  const Operation checked("Linear", operands);
  const bool is_out_by_in = layout == WeightLayout::kOutByIn;
  if (!checked.ok() || x.shape().empty() || weight.shape().size() != 2 ||
      x.shape().back() != weight.shape()[is_out_by_in ? 1 : 0]) {
    return checked.Fail(
        InvalidArgument("%s and the weight %s do not fit as [..., in] and %s",
                        x.value().Describe(), weight.value().Describe(),
                        is_out_by_in ? "[out, in]" : "[in, out]"));
  }
  const int64_t out = weight.shape()[is_out_by_in ? 0 : 1];
  if (bias && bias->shape() != Dims{out}) {
    return checked.Fail(InvalidArgument("the bias must be [%d], and is %s", out,
                                        bias->value().Describe()));
  }
  if (x.value().dtype() == DType::kFloat64 || x.value().numel() == 0 ||
      out == 0) {
    const Variable product =
        MatMul(x, is_out_by_in ? Transpose(weight) : weight);
    return bias ? product + *bias : product;
  }
  if (x.shape().size() == 2) return LinearOfMatrix(operands, is_out_by_in);
  Dims shape = ShapeOf(x);
  const Variable matrix = Reshape(x, {-1, std::exchange(shape.back(), out)});
  operands[0] = &matrix;
  return Reshape(LinearOfMatrix(operands, is_out_by_in), shape);
}

}  // namespace tandem::autograd::nn
