#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "tandem/autograd/math.h"
#include "tandem/autograd/operation.h"
#include "tandem/autograd/ops.h"

namespace tandem::autograd {
namespace {

absl::Status CheckShapes(const Tensor& logits, const Tensor& labels) {
  if (logits.ndim() != 2 || logits.numel() == 0) {
    return InvalidArgument(
        "the logits must be [rows, classes] and not empty, and are %s",
        logits.Describe());
  }
  if (labels.dtype() != DType::kInt64 ||
      labels.shape() != logits.shape().first(1) || !labels.storage().is_cpu()) {
    return InvalidArgument(
        "the labels for %s must be int64[%d] on the CPU, and are %s",
        logits.Describe(), logits.shape()[0], labels.Describe());
  }
  return absl::OkStatus();
}

// Returns one row's loss, and turns its logits into `weight` times its
// derivative: the softmax, less one at the label.
template <typename T>
double LossAndDerivative(absl::Span<T> row, int64_t label, T weight) {
  // Shifting by the largest keeps the exponentials finite.
  const T largest = *std::max_element(row.begin(), row.end());
  const T at_label = row[label] - largest;
  T total = 0;
  for (T& value : row) total += value = std::exp(value - largest);
  for (T& value : row) value *= weight / total;
  row[label] -= weight;
  return std::log(total) - at_label;
}

// The derivative costs next to nothing here, so it is what the node saves.
absl::StatusOr<Tensor> Forward(const Tensor& logits, const Tensor& labels,
                               Tensor& derivative) {
  TANDEM_RETURN_IF_ERROR(CheckShapes(logits, labels));
  const int64_t rows = logits.shape()[0];
  const int64_t classes = logits.shape()[1];
  TANDEM_ASSIGN_OR_RETURN(derivative, logits.Clone());
  double total = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t label = labels.data<int64_t>()[row * labels.strides()[0]];
    if (label < 0 || label >= classes) {
      return InvalidArgument(
          "the label of row %d is %d, and there are %d classes", row, label,
          classes);
    }
    total += math::VisitReal(logits, [&]<typename T>(std::type_identity<T>) {
      return LossAndDerivative(
          absl::Span<T>(derivative.data<T>() + row * classes, classes), label,
          T{1} / rows);
    });
  }
  TANDEM_ASSIGN_OR_RETURN(Tensor loss, math::NewResult({}, {&logits}));
  math::Fill(total / rows, loss);
  return loss;
}

}  // namespace

Variable CrossEntropy(const Variable& logits, const Tensor& labels) {
  Tensor derivative;
  return Operation<1>("CrossEntropy", {&logits})
      .Run([&] { return Forward(logits.value(), labels, derivative); },
           [&](const Tensor& /*result*/) {
             return [saved = std::move(derivative)](int /*operand*/,
                                                    const Tensor& gradient) {
               return math::Multiply(saved, gradient);
             };
           });
}

}  // namespace tandem::autograd
