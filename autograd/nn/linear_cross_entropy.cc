// LinearCrossEntropy of autograd/nn.h.
//
// The logits are too large to keep, and computing them again would add a fourth
// matrix product to the three that the operation needs. But the loss is one
// number, so its gradient only scales those of the operands. The forward step
// therefore turns each row of logits into its own gradient D, in place, as if
// the loss's gradient were 1. It then saves two tensors:
//
// - The gradient of x, D W.
// - The gradient of the weight, D^T x, summed over chunks of rows so that only
//   one chunk of D is held. If all of D is smaller than that, it saves D
//   instead, and the backward step gives the weight a deferred product.

#include <algorithm>
#include <numeric>
#include <vector>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/nn.h"
#include "tandem/autograd/ops/fused_node.h"
#include "tandem/autograd/ops/gemm.h"
#include "tandem/autograd/ops/lookups.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/autograd/ops/sgemm.h"
#include "tandem/core/kernels/nn/softmax.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd::nn {
namespace {

constexpr char kLossName[] = "LinearCrossEntropy";

// With fewer rows in a chunk, the matrix products slow down.
constexpr int64_t kRowsPerChunk = 256;

// Replaces each row of `logits` with its gradient in the mean of `count`
// losses, and sets losses[row] to its loss.
void ReplaceWithGradients(const Matrix<float>& logits, const int64_t* labels,
                          int64_t count, double* losses) {
  const float scale = 1.0F / count;
  kernels::ParallelFor(logits.rows, kernels::GrainFor(logits.columns),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; ++row) {
                           float& at_label = logits.Row(row)[labels[row]];
                           const float logit = at_label;
                           losses[row] =
                               -kernels::SoftmaxInPlace(logits.Row(row), scale,
                                                        logits.columns)
                                    .LogProbability(logit);
                           at_label -= scale;
                         }
                       });
}

// Sets `loss`, and each of the two gradients that is not empty. `chunk` holds
// the logits of as many rows at a time as it has.
absl::Status LossKernel(const Tensor& loss, const Tensor& x_gradient,
                        const Tensor& weight_gradient, const Tensor& chunk,
                        const Tensor& x, const Tensor& weight,
                        const Tensor& labels) {
  using Floats = Matrix<float>;
  const Floats w = Floats::Of(weight);
  const int64_t count = labels.numel();
  std::vector<double> losses(count);
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    end = std::min(begin + chunk.shape()[0], count);
    const Floats rows = Floats::Of(x).Rows(begin, end);
    const Floats d = Floats::Of(chunk).Rows(0, end - begin);
    TANDEM_RETURN_IF_ERROR(Sgemm(d, rows, w.Transposed()));
    ReplaceWithGradients(d, labels.data<int64_t>() + begin, count,
                         &losses[begin]);
    if (x_gradient.numel() > 0) {
      TANDEM_RETURN_IF_ERROR(
          Sgemm(Floats::Of(x_gradient).Rows(begin, end), d, w));
    }
    if (weight_gradient.numel() > 0) {
      TANDEM_RETURN_IF_ERROR(Sgemm(Floats::Of(weight_gradient), d.Transposed(),
                                   rows, {.accumulate = begin > 0}));
    }
  }
  *loss.data<float>() =
      std::accumulate(losses.begin(), losses.end(), 0.0) / count;
  return absl::OkStatus();
}

// Returns whether to save all of D, as opposed to the weight's gradient.
bool SavesLogitGradients(const Variable& x) {
  return x.shape()[0] <= x.shape()[1] + kRowsPerChunk;
}

// Returns the loss. Saves the two tensors, each of which is empty if its
// operand needs no gradient.
absl::StatusOr<Tensor> LossForward(const Variable& x, const Variable& weight,
                                   const Tensor& labels,
                                   const OpContext& op_context,
                                   std::vector<Tensor>& saved) {
  const bool for_x = internal::mode.records && x.requires_grad();
  const bool for_weight = internal::mode.records && weight.requires_grad();
  const bool saves_d = for_weight && SavesLogitGradients(x);
  const auto allocate = [&](bool is_needed, absl::Span<const int64_t> shape) {
    return is_needed ? op_context.New(shape, DType::kFloat32) : Tensor();
  };
  const int64_t rows = x.shape()[0];
  TANDEM_ASSIGN_OR_RETURN(Tensor loss, allocate(true, {}));
  TANDEM_ASSIGN_OR_RETURN(const Tensor x_gradient, allocate(for_x, x.shape()));
  TANDEM_ASSIGN_OR_RETURN(const Tensor weight_gradient,
                          allocate(for_weight && !saves_d, weight.shape()));
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor chunk,
      allocate(true, {saves_d ? rows : std::min(rows, kRowsPerChunk),
                      weight.shape()[0]}));
  TANDEM_ASSIGN_OR_RETURN(const Tensor left,
                          WithUsableLayout(op_context, x.value()));
  TANDEM_ASSIGN_OR_RETURN(const Tensor right,
                          WithUsableLayout(op_context, weight.value()));
  TANDEM_RETURN_IF_ERROR(RunOnHost(op_context.stream, LossKernel, loss,
                                   x_gradient, weight_gradient, chunk, left,
                                   right, labels));
  saved = {x_gradient, saves_d ? chunk : weight_gradient};
  return loss;
}

// Returns the weight's gradient, given what the forward step saved for it.
Variable GradientOfWeight(const Variable& x, const Variable& saved,
                          const Variable& gradient) {
  if (SavesLogitGradients(x)) {
    return DeferredProduct(Transpose(saved), x * gradient);
  }
  if (!internal::CanDefer(gradient)) return saved * gradient;
  return VariableAccess::Defer(internal::DeferredGradient::Of(
      saved.value(), *gradient.value().data<float>()));
}

absl::StatusOr<Variables> LossBackward(const OpContext& /*op_context*/,
                                       const Variables& operands,
                                       const std::vector<Tensor>& saved,
                                       const Variable& gradient) {
  Variables gradients(2);
  if (operands[0].requires_grad()) {
    gradients[0] = Variable::Constant(saved[0]) * gradient;
  }
  if (operands[1].requires_grad()) {
    gradients[1] =
        GradientOfWeight(operands[0], Variable::Constant(saved[1]), gradient);
  }
  return gradients;
}

}  // namespace

Variable LinearCrossEntropy(const Variable& x, const Variable& weight,
                            const Tensor& labels,
                            std::optional<int64_t> ignored) {
  const Operation checked(kLossName, {&x, &weight});
  if (!checked.ok() || x.shape().empty() || weight.shape().size() != 2 ||
      x.shape().back() != weight.shape()[1]) {
    return checked.Fail(InvalidArgument(
        "%s and the weight %s do not fit as [..., width] and [classes, width]",
        x.value().Describe(), weight.value().Describe()));
  }
  const absl::StatusOr<CountedLabels> counted =
      CountedLabels::Of(labels, weight.shape()[0], ignored, x.value(),
                        "the features must be [..., width]");
  if (!counted.ok()) return checked.Fail(counted.status());
  const Variable rows = counted->RowsOf(kLossName, x);
  // With every label ignored, the loss is NaN and the gradients are zero.
  if (counted->rows.numel() == 0) return Mean(Linear(rows, weight));
  return RunFused(
      kLossName, {rows, weight},
      [&](const OpContext& op_context, std::vector<Tensor>& saved) {
        return LossForward(rows, weight, counted->labels, op_context, saved);
      },
      LossBackward,
      [labels = counted->labels](absl::Span<const Variable> in) {
        return CrossEntropy(Linear(in[0], in[1]), labels);
      });
}

}  // namespace tandem::autograd::nn
