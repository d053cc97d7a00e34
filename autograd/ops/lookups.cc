// The operations of autograd/ops.h that select elements by index: Embedding and
// CrossEntropy.

#include <algorithm>
#include <cstring>
#include <limits>

#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"

namespace tandem::autograd {
namespace {

// Returns a contiguous copy of `indices`, after checking that each is from 0 to
// `limit` - 1 or equals `ignored`. The copy keeps the caller from changing them
// between the check and their use. `what` names them in errors.
absl::StatusOr<Tensor> CopyIndices(const char* what, const Tensor& indices,
                                   int64_t limit,
                                   std::optional<int64_t> ignored) {
  if (indices.dtype() != DType::kInt64 || !indices.storage().is_cpu()) {
    return InvalidArgument("%s must be int64 on the CPU, unlike %s", what,
                           DescribeWithDevice(indices));
  }
  TANDEM_ASSIGN_OR_RETURN(Tensor copy, OpContext().Copy(indices));
  for (int64_t i = 0; i < copy.numel(); ++i) {
    const int64_t index = copy.data<int64_t>()[i];
    if ((index < 0 || index >= limit) && index != ignored) {
      return InvalidArgument("element %d of %s is %d, and must be from 0 to %d",
                             i, what, index, limit - 1);
    }
  }
  return copy;
}

Variable AddToRows(const Variable& x, const Tensor& indices, int64_t rows);

// Returns the rows of `table` that `indices` selects, as an operation called
// `name`. `indices` must be contiguous and in range, as from CopyIndices.
Variable TakeRows(const char* name, const Variable& table,
                  const Tensor& indices) {
  const auto kernel = [](const Tensor& out, const Tensor& from,
                         const Tensor& row_indices) {
    const size_t bytes = from.shape()[1] * SizeOf(from.dtype());
    for (int64_t i = 0; i < row_indices.numel() && bytes > 0; ++i) {
      std::memcpy(out.data<char>() + i * bytes,
                  from.data<char>() + row_indices.data<int64_t>()[i] * bytes,
                  bytes);
    }
  };
  return Operation(name, {&table})
      .Run(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            Dims shape(indices.shape().begin(), indices.shape().end());
            shape.push_back(table.shape()[1]);
            TANDEM_ASSIGN_OR_RETURN(const Tensor dense,
                                    op_context.Contiguous(table.value()));
            TANDEM_ASSIGN_OR_RETURN(Tensor result,
                                    op_context.New(shape, dense.dtype()));
            TANDEM_RETURN_IF_ERROR(
                RunOnHost(op_context.stream, kernel, result, dense, indices));
            return result;
          },
          [indices, rows = table.shape()[0]](int /*operand*/,
                                             const Variable& gradient) {
            return AddToRows(gradient, indices, rows);
          });
}

// Returns a table of `rows` rows of zeros, with row i of `x` added to row
// indices[i]. AddToRows and TakeRows are each other's derivatives.
Variable AddToRows(const Variable& x, const Tensor& indices, int64_t rows) {
  const auto kernel = [](const Tensor& out, const Tensor& from,
                         const Tensor& row_indices) {
    const int64_t width = out.shape()[1];
    VisitFloatType(out, [&]<typename T>(std::type_identity<T>) {
      for (int64_t i = 0; i < row_indices.numel(); ++i) {
        T* const row = out.data<T>() + row_indices.data<int64_t>()[i] * width;
        for (int64_t j = 0; j < width; ++j) {
          row[j] += from.data<T>()[i * width + j];
        }
      }
    });
  };
  return Operation("AddToRows", {&x})
      .Run(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            TANDEM_ASSIGN_OR_RETURN(const Tensor dense,
                                    op_context.Contiguous(x.value()));
            TANDEM_ASSIGN_OR_RETURN(
                Tensor table,
                op_context.Full({rows, x.shape().back()}, dense.dtype(), 0));
            TANDEM_RETURN_IF_ERROR(
                RunOnHost(op_context.stream, kernel, table, dense, indices));
            return table;
          },
          [indices](int /*operand*/, const Variable& gradient) {
            return TakeRows("Embedding", gradient, indices);
          });
}

// The labels that count towards a loss, in two int64 vectors of one length.
struct CountedLabels {
  // The rows of the logits whose label is not ignored.
  Tensor rows;
  // The index of each label's logit, among the elements of those rows alone.
  Tensor positions;
};

// Checks the shapes and the labels, and returns those that are not `ignored`.
absl::StatusOr<CountedLabels> CountLabels(const Tensor& logits,
                                          const Tensor& labels,
                                          std::optional<int64_t> ignored) {
  if (logits.ndim() == 0 || logits.numel() == 0 ||
      labels.shape() != logits.shape().first(logits.ndim() - 1)) {
    return InvalidArgument(
        "the logits must be [..., classes] and not empty, and the labels "
        "[...], unlike %s and %s",
        logits.Describe(), labels.Describe());
  }
  const int64_t classes = logits.shape().back();
  TANDEM_ASSIGN_OR_RETURN(const Tensor copy,
                          CopyIndices("the labels", labels, classes, ignored));
  TANDEM_ASSIGN_OR_RETURN(const Tensor rows,
                          Tensor::Empty({copy.numel()}, DType::kInt64));
  auto* const values = copy.data<int64_t>();
  int64_t counted = 0;
  for (int64_t row = 0; row < copy.numel(); ++row) {
    if (values[row] == ignored) continue;
    rows.data<int64_t>()[counted] = row;
    values[counted] = counted * classes + values[row];
    ++counted;
  }
  return CountedLabels{*rows.Slice(0, 0, counted),
                       *copy.Reshape({copy.numel()})->Slice(0, 0, counted)};
}

}  // namespace

Variable Embedding(const Variable& table, const Tensor& indices) {
  const Operation checked("Embedding", {&table});
  if (!checked.ok() || table.value().ndim() != 2) {
    return checked.Fail(
        InvalidArgument("the table must be [rows, width], and is %s",
                        table.value().Describe()));
  }
  const absl::StatusOr<Tensor> copy =
      CopyIndices("the indices", indices, table.shape()[0], std::nullopt);
  if (!copy.ok()) return checked.Fail(copy.status());
  return TakeRows("Embedding", table, *copy);
}

Variable CrossEntropy(const Variable& logits, const Tensor& labels,
                      std::optional<int64_t> ignored) {
  const Operation checked("CrossEntropy", {&logits});
  if (!checked.ok()) return checked.Fail();
  const absl::StatusOr<CountedLabels> counted =
      CountLabels(logits.value(), labels, ignored);
  if (!counted.ok()) return checked.Fail(counted.status());
  const int64_t count = counted->rows.numel();
  // Drop the ignored rows before any arithmetic. A gradient of zero would not
  // cancel the NaN that LogSoftmax makes of a row such as all -infinity.
  const Variable rows =
      count == labels.numel()
          ? logits
          : TakeRows("CrossEntropy",
                     Reshape(logits, {-1, logits.shape().back()}),
                     counted->rows);
  // With the log-probabilities as a table of one column, TakeRows can select
  // those of the labels.
  const Variable column = Reshape(LogSoftmax(rows), {-1, 1});
  if (!column.status().ok()) return checked.Fail(column.status());
  return SumTo("CrossEntropy",
               -TakeRows("CrossEntropy", column, counted->positions), {},
               count);
}

}  // namespace tandem::autograd
