// CrossEntropy of autograd/ops.h. It saves one tensor of the logits' size,
// their LogSoftmax, from which the backward step makes their gradient in one
// pass. It does not save the logits, so the caller may free or overwrite them.

#include <algorithm>
#include <cmath>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/autograd/ops/lookups.h"
#include "tandem/core/kernels/nn/softmax.h"

namespace tandem::autograd {
namespace {

constexpr char kCrossEntropy[] = "CrossEntropy";

// Sets `loss` to the mean of minus each row's log-probability at its label.
void MeanLossKernel(const Tensor& loss, const Tensor& log_p,
                    const Tensor& labels) {
  VisitFloatType(loss, [&]<typename T>(std::type_identity<T>) {
    // Dividing each term keeps a sum in float64 from overflowing.
    const auto count = static_cast<double>(labels.numel());
    double mean = count > 0 ? 0 : NAN;
    for (int64_t row = 0; row < labels.numel(); ++row) {
      mean -=
          log_p
              .data<T>()[row * log_p.shape()[1] + labels.data<int64_t>()[row]] /
          count;
    }
    *loss.data<T>() = static_cast<T>(mean);
  });
}

// Sets `out` to the probabilities, less 1 at each row's label, times the loss's
// `gradient` over the number of rows.
void LogitGradientKernel(const Tensor& out, const Tensor& gradient,
                         const Tensor& log_p, const Tensor& labels) {
  const int64_t classes = out.shape()[1];
  VisitFloatType(out, [&]<typename T>(std::type_identity<T>) {
    const double scale = double{*gradient.data<T>()} / labels.numel();
    kernels::ParallelFor(
        labels.numel(), kernels::GrainFor(classes),
        [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const T* const from = log_p.data<T>() + row * classes;
            T* const to = out.data<T>() + row * classes;
            if constexpr (std::is_same_v<T, float>) {
              kernels::ApplySoftmax(from, {.largest = 0, .sum = 1}, scale, to,
                                    classes);
            } else {
              for (int64_t i = 0; i < classes; ++i) {
                to[i] = scale * std::exp(from[i]);
              }
            }
            to[labels.data<int64_t>()[row]] -= static_cast<T>(scale);
          }
        });
  });
}

// Returns a constant like `log_p`, with 1 at each row's label and 0 elsewhere.
Variable OneHot(const Tensor& log_p, const Tensor& labels) {
  absl::StatusOr<Tensor> hot = Tensor::Zeros(log_p.shape(), log_p.dtype());
  if (!hot.ok()) return Variable::Failed(hot.status());
  VisitFloatType(*hot, [&]<typename T>(std::type_identity<T>) {
    for (int64_t row = 0; row < labels.numel(); ++row) {
      hot->data<T>()[row * log_p.shape()[1] + labels.data<int64_t>()[row]] = 1;
    }
  });
  hot = OpContext::Of(log_p).Copy(*hot);
  return hot.ok() ? Variable::Constant(*hot) : Variable::Failed(hot.status());
}

Variable LogitGradient(const Variable& gradient, const Variable& log_p,
                       const Tensor& labels) {
  return Operation(kCrossEntropy, {&gradient, &log_p})
      .RunWithHistoryOf(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            TANDEM_ASSIGN_OR_RETURN(Tensor out,
                                    op_context.NewLike(log_p.value()));
            TANDEM_RETURN_IF_ERROR(
                RunOnHost(op_context.stream, LogitGradientKernel, out,
                          gradient.value(), log_p.value(), labels));
            return out;
          },
          [&] {
            const double count = std::max<int64_t>(labels.numel(), 1);
            return (Exp(log_p) - OneHot(log_p.value(), labels)) *
                   (gradient / count);
          });
}

}  // namespace

Variable CrossEntropy(const Variable& logits, const Tensor& labels,
                      std::optional<int64_t> ignored) {
  const Operation checked(kCrossEntropy, {&logits});
  if (!checked.ok()) return checked.Fail();
  const absl::StatusOr<CountedLabels> counted = CountedLabels::Of(
      labels, logits.shape().empty() ? 0 : logits.shape().back(), ignored,
      logits.value(), "the logits must be [..., classes]");
  if (!counted.ok()) return checked.Fail(counted.status());
  const Variable rows = counted->RowsOf(kCrossEntropy, logits);
  // Only a second derivative follows the history of this.
  const Variable log_p = LogSoftmax(rows);
  if (!log_p.status().ok()) return checked.Fail(log_p.status());
  return Operation(kCrossEntropy, {&rows})
      .Run(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            TANDEM_ASSIGN_OR_RETURN(Tensor loss,
                                    op_context.New({}, log_p.value().dtype()));
            TANDEM_RETURN_IF_ERROR(RunOnHost(op_context.stream, MeanLossKernel,
                                             loss, log_p.value(),
                                             counted->labels));
            return loss;
          },
          [targets = counted->labels](int /*operand*/, const Variable& gradient,
                                      const Variable& saved) {
            return LogitGradient(gradient, saved, targets);
          },
          &log_p);
}

}  // namespace tandem::autograd
