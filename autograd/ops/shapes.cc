// The operations of autograd/ops.h that rearrange or copy elements without
// arithmetic: the views, Concatenate and CopyTo.

#include <algorithm>
#include <functional>
#include <vector>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/elementwise.h"
#include "tandem/core/kernels/combine/unchecked.h"

namespace tandem::autograd {
namespace {

// Removes the "Method: " with which Tensor's errors begin, since Operation will
// put the operation's name there.
absl::StatusOr<Tensor> StripErrorPrefix(absl::StatusOr<Tensor> view) {
  if (view.ok()) return view;
  const std::string_view message = MessageOf(view.status());
  const size_t colon = message.find(": ");
  return InvalidArgument("%s",
                         message.substr(colon == message.npos ? 0 : colon + 2));
}

// Returns `wanted`, with an extent of -1 replaced by the one that gives as many
// elements as `x` has. Tensor::Reshape checks everything else.
absl::StatusOr<Dims> InferShape(absl::Span<const int64_t> wanted,
                                const Tensor& x) {
  Dims shape(wanted.begin(), wanted.end());
  if (std::ranges::count(shape, -1) != 1) return shape;
  int64_t count = x.numel();
  for (const int64_t extent : shape) {
    if (extent == 0 || count % extent != 0) {
      return InvalidArgument("%s does not fit the shape %s", x.Describe(),
                             ShapeToString(wanted));
    }
    if (extent > 0) count /= extent;
  }
  *std::ranges::find(shape, -1) = count;
  return shape;
}

// Copies `part` into `whole`, starting at index `begin` of dimension `dim`.
absl::Status CopyInto(const OpContext& op_context, const Tensor& whole, int dim,
                      int64_t begin, const Tensor& part) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor destination,
                          whole.Slice(dim, begin, begin + part.shape()[dim]));
  return kernels::CombineUnchecked(destination, {{1, part}}, 0,
                                   op_context.stream);
}

// Says where a part lies in a whole that is zero elsewhere, as the gradient of
// a slice does in that of its operand.
struct Padding {
  Dims ShapeOfWhole(const Tensor& part) const {
    Dims shape(part.shape().begin(), part.shape().end());
    shape[dim] = extent;
    return shape;
  }

  // Writes rows of the whole, as a DeferredGradient::Writer does.
  absl::Status WriteRows(Tensor part, const Tensor& rows, int64_t first_row,
                         bool accumulate) const {
    if (!accumulate) {
      TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(rows, {}, 0, Stream()));
    }
    // Cut both tensors down to the rows that they have in common.
    const int64_t part_first_row = dim == 0 ? begin : 0;
    const int64_t from = std::max(first_row, part_first_row);
    const int64_t to =
        std::min(first_row + rows.shape()[0], part_first_row + part.shape()[0]);
    if (from >= to) return absl::OkStatus();
    part = *part.Slice(0, from - part_first_row, to - part_first_row);
    Tensor place = *rows.Slice(0, from - first_row, to - first_row);
    if (dim != 0) place = *place.Slice(dim, begin, begin + part.shape()[dim]);
    return internal::WriteScaled(place, 1, part, accumulate);
  }

  // Along `dim`, the part starts at `begin` and the whole has `extent`.
  int dim;
  int64_t begin;
  int64_t extent;
};

// Returns `x` padded with zeros. Pad and Slice are each other's derivatives.
Variable Pad(const Variable& x, const Padding& padding) {
  return Operation("Pad", {&x})
      .Run(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            const Tensor& part = x.value();
            TANDEM_ASSIGN_OR_RETURN(
                Tensor whole,
                op_context.Full(padding.ShapeOfWhole(part), part.dtype(), 0));
            TANDEM_RETURN_IF_ERROR(
                CopyInto(op_context, whole, padding.dim, padding.begin, part));
            return whole;
          },
          [dim = padding.dim, begin = padding.begin, shape = ShapeOf(x)](
              int /*operand*/, const Variable& gradient) {
            return Slice(gradient, dim, begin, begin + shape[dim]);
          });
}

// Returns the gradient of a slice's operand, given that of the slice. It is
// deferred if it can be, so that n slices of one Variable cost their own size,
// and not n times the whole.
Variable GradientOfSliced(const Variable& gradient, const Padding& padding) {
  if (!internal::CanDefer(gradient)) return Pad(gradient, padding);
  const Tensor& part = gradient.value();
  return VariableAccess::Defer(
      {padding.ShapeOfWhole(part),
       {&part},
       std::bind_front(&Padding::WriteRows, padding, part)});
}

// Returns the index along `dim` at which each part starts when they are
// concatenated, followed by the total extent. Fails unless the parts agree in
// every other dimension.
absl::StatusOr<std::vector<int64_t>> PartOffsets(
    absl::Span<const Variable> parts, int dim) {
  std::vector<int64_t> starts = {0};
  for (const Variable& part : parts) {
    Dims shape = ShapeOf(part);
    const int64_t extent =
        dim < std::ssize(shape)
            ? std::exchange(shape[dim], parts[0].shape()[dim])
            : 0;
    if (parts[0].shape() != shape || extent > INT64_MAX - starts.back()) {
      return InvalidArgument("%s and %s cannot be joined along dimension %d",
                             parts[0].value().Describe(),
                             part.value().Describe(), dim);
    }
    starts.push_back(starts.back() + extent);
  }
  return starts;
}

// Copies `x` to the stream and allocator of `target`. The derivative copies the
// gradient back.
Variable CopyToContext(const Variable& x, const OpContext& target) {
  return Operation("CopyTo", {&x})
      .Run(
          [&](const OpContext& /*op_context*/) {
            return target.Copy(x.value());
          },
          [source = OpContext::Of(x.value())](int /*operand*/,
                                              const Variable& gradient) {
            return CopyToContext(gradient, source);
          });
}

}  // namespace

Variable Reshape(const Variable& x, absl::Span<const int64_t> shape) {
  const auto forward =
      [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
    TANDEM_ASSIGN_OR_RETURN(const Dims full, InferShape(shape, x.value()));
    TANDEM_ASSIGN_OR_RETURN(const Tensor dense,
                            op_context.Contiguous(x.value()));
    return StripErrorPrefix(dense.Reshape(full));
  };
  const auto derivative = [old = ShapeOf(x)](int /*operand*/,
                                             const Variable& gradient) {
    return Reshape(gradient, old);
  };
  Operation operation("Reshape", {&x});
  return x.value().is_contiguous() ? operation.View(forward, derivative)
                                   : operation.Run(forward, derivative);
}

Variable Transpose(const Variable& x, int dim_a, int dim_b) {
  return Operation("Transpose", {&x})
      .View(
          [&](const OpContext& /*op_context*/) -> absl::StatusOr<Tensor> {
            TANDEM_ASSIGN_OR_RETURN(const int a, ResolveDim(x.value(), dim_a));
            TANDEM_ASSIGN_OR_RETURN(const int b, ResolveDim(x.value(), dim_b));
            return x.value().Transpose(a, b);
          },
          [=](int /*operand*/, const Variable& gradient) {
            return Transpose(gradient, dim_a, dim_b);
          });
}

Variable Slice(const Variable& x, int dim, int64_t begin, int64_t end) {
  Operation operation("Slice", {&x});
  const absl::StatusOr<int> along = ResolveDim(x.value(), dim);
  if (!along.ok()) return operation.Fail(along.status());
  return operation.View(
      [&](const OpContext& /*op_context*/) {
        return StripErrorPrefix(x.value().Slice(*along, begin, end));
      },
      [padding = Padding{*along, begin, x.shape()[*along]}](
          int /*operand*/, const Variable& gradient) {
        return GradientOfSliced(gradient, padding);
      });
}

Variable Expand(const Variable& x, absl::Span<const int64_t> shape) {
  return Operation("Expand", {&x})
      .View(
          [&](const OpContext& /*op_context*/) {
            return StripErrorPrefix(x.value().Expand(shape));
          },
          [old = ShapeOf(x)](int /*operand*/, const Variable& gradient) {
            return gradient.shape() == old ? gradient
                                           : SumTo("Sum", gradient, old);
          });
}

Variable Concatenate(absl::Span<const Variable> parts, int dim) {
  if (parts.empty()) {
    return Variable::Failed(InvalidArgument("Concatenate: there are no parts"));
  }
  std::vector<const Variable*> operands;
  for (const Variable& part : parts) operands.push_back(&part);
  const Operation operation("Concatenate", operands);
  const absl::StatusOr<int> along = ResolveDim(parts[0].value(), dim);
  if (!along.ok()) return operation.Fail(along.status());
  const absl::StatusOr<std::vector<int64_t>> starts =
      PartOffsets(parts, *along);
  if (!starts.ok()) return operation.Fail(starts.status());
  return operation.Run(
      [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
        Dims shape = ShapeOf(parts[0]);
        shape[*along] = starts->back();
        TANDEM_ASSIGN_OR_RETURN(
            Tensor whole, op_context.New(shape, parts[0].value().dtype()));
        for (size_t i = 0; i < parts.size(); ++i) {
          TANDEM_RETURN_IF_ERROR(CopyInto(op_context, whole, *along,
                                          (*starts)[i], parts[i].value()));
        }
        return whole;
      },
      [along = *along, starts = *starts](int operand,
                                         const Variable& gradient) {
        return Slice(gradient, along, starts[operand], starts[operand + 1]);
      });
}

Variable CopyTo(const Variable& x, const Allocator& allocator) {
  const Stream* const scoped = internal::mode.stream;
  const bool is_scoped =
      scoped != nullptr && scoped->device() == allocator.device();
  return CopyToContext(
      x,
      {is_scoped ? *scoped : allocator.device().default_stream(), allocator});
}

}  // namespace tandem::autograd
