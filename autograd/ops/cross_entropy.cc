// CrossEntropy of autograd/ops.h. In float32 the forward step only reads the
// logits, and the backward step makes one tensor of their size: their gradient.

#include <algorithm>
#include <numeric>
#include <vector>

#include "tandem/autograd/fused.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/autograd/ops/lookups.h"
#include "tandem/core/kernels/nn/softmax.h"

namespace tandem::autograd {
namespace {

using kernels::SoftmaxNormalizer;

// Sets the loss, and saves the normalizer of each row that counts.
absl::Status CrossEntropyForward(const CountedLabels& counted,
                                 const FusedOp::Tensors& t) {
  const int64_t classes = t.operands[0].shape().back();
  std::vector<double> losses(counted.rows.numel());
  kernels::ParallelFor(std::ssize(losses), kernels::GrainFor(classes),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t i = begin; i < end; ++i) {
                           const float* const row =
                               t.operand(0) +
                               counted.rows.data<int64_t>()[i] * classes;
                           const SoftmaxNormalizer normalizer =
                               kernels::FindSoftmaxNormalizer(row, classes);
                           t.saved[0].data<SoftmaxNormalizer>()[i] = normalizer;
                           losses[i] = -normalizer.LogProbability(
                               row[counted.labels.data<int64_t>()[i]]);
                         }
                       });
  *t.output() =
      std::accumulate(losses.begin(), losses.end(), 0.0) / losses.size();
  return absl::OkStatus();
}

// Sets each counted row's gradient to its softmax, less 1 at its label, times
// the loss's gradient over the number of such rows.
absl::Status CrossEntropyBackward(const CountedLabels& counted,
                                  const FusedOp::Tensors& t) {
  const int64_t classes = t.operands[0].shape().back();
  const int64_t count = counted.rows.numel();
  if (count * classes < t.outputs[0].numel()) {
    std::fill_n(t.output(), t.outputs[0].numel(), 0);
  }
  const double scale = double{*t.gradient()} / count;
  kernels::ParallelFor(
      count, kernels::GrainFor(classes), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t first = counted.rows.data<int64_t>()[i] * classes;
          kernels::ApplySoftmax(t.operand(0) + first,
                                t.saved[0].data<SoftmaxNormalizer>()[i], scale,
                                t.output() + first, classes);
          t.output()[first + counted.labels.data<int64_t>()[i]] -=
              static_cast<float>(scale);
        }
      });
  return absl::OkStatus();
}

Variable ComposedCrossEntropy(const CountedLabels& counted,
                              const Variable& logits) {
  const Operation checked("CrossEntropy", {&logits});
  // With the log-probabilities as a table of one column, TakeRows can select
  // those of the labels.
  const Variable column =
      Reshape(LogSoftmax(counted.RowsOf("CrossEntropy", logits)), {-1, 1});
  const absl::StatusOr<Tensor> positions = counted.labels.Clone();
  if (!column.status().ok()) return checked.Fail(column.status());
  if (!positions.ok()) return checked.Fail(positions.status());
  for (int64_t i = 0; i < positions->numel(); ++i) {
    positions->data<int64_t>()[i] += i * logits.shape().back();
  }
  return SumTo("CrossEntropy", -TakeRows("CrossEntropy", column, *positions),
               {}, positions->numel());
}

}  // namespace

Variable CrossEntropy(const Variable& logits, const Tensor& labels,
                      std::optional<int64_t> ignored) {
  const Operation checked("CrossEntropy", {&logits});
  if (!checked.ok()) return checked.Fail();
  const absl::StatusOr<CountedLabels> counted = CountedLabels::Of(
      labels, logits.shape().empty() ? 0 : logits.shape().back(), ignored,
      logits.value(), "the logits must be [..., classes]");
  if (!counted.ok()) return checked.Fail(counted.status());
  return FusedOp{.name = "CrossEntropy",
                 .saved_shapes = {{counted->rows.numel(),
                                   sizeof(SoftmaxNormalizer) / sizeof(float)}},
                 .forward = std::bind_front(CrossEntropyForward, *counted),
                 .backward = std::bind_front(CrossEntropyBackward, *counted),
                 .composed =
                     [counted = *counted](absl::Span<const Variable> in) {
                       return ComposedCrossEntropy(counted, in[0]);
                     }}
      .Run({logits});
}

}  // namespace tandem::autograd
