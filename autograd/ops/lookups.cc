// Implements Embedding of autograd/ops.h, and ops/lookups.h.

#include "tandem/autograd/ops/lookups.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/core/kernels/cpu/elementwise.h"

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

// Writes rows, as a DeferredGradient::Writer does, of a table of zeros, in
// which row i of `x` has been added to row indices[i]. `x` must be contiguous.
absl::Status WriteTableRows(const Tensor& x, const Tensor& indices,
                            const Tensor& rows, int64_t first_row,
                            bool accumulate) {
  const int64_t width = rows.shape()[1];
  VisitFloatType(rows, [&]<typename T>(std::type_identity<T>) {
    if (!accumulate) std::fill_n(rows.data<T>(), rows.numel(), 0);
    for (int64_t i = 0; i < indices.numel(); ++i) {
      const int64_t row = indices.data<int64_t>()[i] - first_row;
      if (row < 0 || row >= rows.shape()[0]) continue;
      T* const sum = rows.data<T>() + row * width;
      kernels::Linear(T{1}, sum, T{1}, x.data<T>() + i * width, sum, width);
    }
  });
  return absl::OkStatus();
}

// Returns a table of `rows` rows of zeros, with row i of `x` added to row
// indices[i]. AddToRows and TakeRows are each other's derivatives.
Variable AddToRows(const Variable& x, const Tensor& indices, int64_t rows) {
  const auto kernel = [](const Tensor& from, const Tensor& row_indices,
                         const Tensor& table) {
    return WriteTableRows(from, row_indices, table, 0, /*accumulate=*/false);
  };
  return Operation("AddToRows", {&x})
      .Run(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            TANDEM_ASSIGN_OR_RETURN(const Tensor dense,
                                    op_context.Contiguous(x.value()));
            TANDEM_ASSIGN_OR_RETURN(
                Tensor table,
                op_context.New({rows, x.shape().back()}, dense.dtype()));
            TANDEM_RETURN_IF_ERROR(
                RunOnHost(op_context.stream, kernel, dense, indices, table));
            return table;
          },
          [indices](int /*operand*/, const Variable& gradient) {
            return TakeRows("Embedding", gradient, indices);
          });
}

// Returns the gradient of a table of `rows` rows, given that of the rows that
// were taken from it. It is deferred if it can be, so that adding it to another
// gradient touches only those rows.
Variable GradientOfTable(const Variable& gradient, const Tensor& indices,
                         int64_t rows) {
  if (!internal::CanDefer(gradient)) return AddToRows(gradient, indices, rows);
  const absl::StatusOr<Tensor> dense = gradient.value().Contiguous();
  if (!dense.ok()) return Variable::Failed(dense.status());
  return VariableAccess::Defer(
      {{rows, dense->shape().back()},
       {&*dense},
       std::bind_front(WriteTableRows, *dense, indices)});
}

}  // namespace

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
            return GradientOfTable(gradient, indices, rows);
          });
}

absl::StatusOr<CountedLabels> CountedLabels::Of(const Tensor& labels,
                                                int64_t classes,
                                                std::optional<int64_t> ignored,
                                                const Tensor& x,
                                                const char* what) {
  if (x.ndim() == 0 || x.numel() == 0 ||
      labels.shape() != x.shape().first(x.ndim() - 1)) {
    return InvalidArgument(
        "%s and not empty, and the labels [...], unlike %s and %s", what,
        x.Describe(), labels.Describe());
  }
  TANDEM_ASSIGN_OR_RETURN(const Tensor copy,
                          CopyIndices("the labels", labels, classes, ignored));
  TANDEM_ASSIGN_OR_RETURN(const Tensor rows,
                          Tensor::Empty({copy.numel()}, DType::kInt64));
  auto* const values = copy.data<int64_t>();
  int64_t counted = 0;
  for (int64_t row = 0; row < copy.numel(); ++row) {
    if (values[row] == ignored) continue;
    rows.data<int64_t>()[counted] = row;
    values[counted++] = values[row];
  }
  return CountedLabels{*rows.Slice(0, 0, counted),
                       *copy.Reshape({copy.numel()})->Slice(0, 0, counted)};
}

Variable CountedLabels::RowsOf(const char* name, const Variable& x) const {
  const Variable matrix =
      x.shape().size() == 2 ? x : Reshape(x, {-1, x.shape().back()});
  return matrix.shape()[0] == rows.numel() ? matrix
                                           : TakeRows(name, matrix, rows);
}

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

}  // namespace tandem::autograd
