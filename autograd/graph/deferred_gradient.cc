#include "tandem/autograd/graph/deferred_gradient.h"

#include <algorithm>
#include <utility>

#include "tandem/autograd/scopes.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd::internal {

DeferredGradient::DeferredGradient(Dims shape,
                                   absl::Span<const Tensor* const> inputs,
                                   Writer write)
    : shape_(std::move(shape)),
      dtype_(inputs[0]->dtype()),
      allocator_(inputs[0]->storage().allocator_for_results()),
      terms_{std::move(write)} {
  for (const Tensor* input : inputs) {
    input_bytes_ += inputs_.emplace_back(input->storage()).size();
  }
}

DeferredGradient DeferredGradient::Of(const Tensor& gradient, double scale) {
  return {{gradient.shape().begin(), gradient.shape().end()},
          {&gradient},
          [=](const Tensor& rows, int64_t first_row, bool accumulate) {
            const Tensor part =
                rows.ndim() == 0 ? gradient
                                 : *gradient.Slice(0, first_row,
                                                   first_row + rows.shape()[0]);
            return WriteScaled(rows, scale, part, accumulate);
          }};
}

void DeferredGradient::Append(const DeferredGradient& other) {
  terms_.insert(terms_.end(), other.terms_.begin(), other.terms_.end());
  inputs_.insert(inputs_.end(), other.inputs_.begin(), other.inputs_.end());
  input_bytes_ += other.input_bytes_;
}

bool DeferredGradient::IsCheaperToAppend(const DeferredGradient& other) const {
  size_t evaluated_bytes = SizeOf(dtype_);
  for (const int64_t extent : shape_) evaluated_bytes *= extent;
  return input_bytes_ + other.input_bytes_ <= evaluated_bytes;
}

absl::Status DeferredGradient::WriteRows(const Tensor& rows, int64_t first_row,
                                         bool accumulate) const {
  if (rows.numel() == 0) return absl::OkStatus();
  const auto overlaps_rows = [&](const Storage& input) {
    const auto* const begin = static_cast<const char*>(input.data());
    return std::less()(begin, rows.data<const char>() + rows.nbytes()) &&
           std::less()(rows.data<const char>(), begin + input.size());
  };
  if (std::ranges::any_of(inputs_, overlaps_rows)) {
    TANDEM_ASSIGN_OR_RETURN(const Tensor apart,
                            Tensor::Empty(rows.shape(), dtype_));
    TANDEM_RETURN_IF_ERROR(WriteRows(apart, first_row, /*accumulate=*/false));
    return WriteScaled(rows, 1, apart, accumulate);
  }
  for (const Writer& write : terms_) {
    TANDEM_RETURN_IF_ERROR(
        write(rows, first_row, std::exchange(accumulate, true)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> DeferredGradient::Evaluate() const {
  TANDEM_ASSIGN_OR_RETURN(Tensor whole,
                          Tensor::Empty(shape_, dtype_, allocator_));
  TANDEM_RETURN_IF_ERROR(WriteRows(whole, 0, /*accumulate=*/false));
  return whole;
}

bool CanDefer(const Variable& gradient) {
  return !mode.records && gradient.status().ok() &&
         gradient.value().storage().is_cpu();
}

absl::Status WriteScaled(const Tensor& out, double scale, const Tensor& x,
                         bool accumulate) {
  return accumulate
             ? kernels::CombineUnchecked(out, {{1, out}, {scale, x}}, 0, {})
             : kernels::CombineUnchecked(out, {{scale, x}}, 0, {});
}

}  // namespace tandem::autograd::internal
