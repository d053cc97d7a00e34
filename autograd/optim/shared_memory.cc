#include "tandem/autograd/optim/shared_memory.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/overlap.h"

namespace tandem::autograd::internal {
namespace {

// Returns a + b in new memory, for two gradients of one parameter.
absl::StatusOr<Tensor> SumOfGradients(const Tensor& a, const Tensor& b) {
  const OpContext op_context = OpContext::Of(a);
  TANDEM_ASSIGN_OR_RETURN(Tensor sum, op_context.NewLike(a));
  op_context.WaitAndRecordUse(b);
  TANDEM_RETURN_IF_ERROR(
      kernels::CombineUnchecked(sum, {{1, a}, {1, b}}, 0, op_context.stream));
  return sum;
}

// Returns whether `a` and `b` are the same view.
bool IsSameView(const Tensor& a, const Tensor& b) {
  return OverlapOf(a, b).value_or(Overlap::kPartial) == Overlap::kSameView;
}

}  // namespace

absl::StatusOr<SharedMemory> SharedMemory::Find(
    const Variables& parameters, absl::Span<const std::vector<Tensor>> states,
    bool is_linear, bool decays_weights) {
  std::vector<const Tensor*> values;
  std::vector<Range> ranges;
  for (size_t i = 0; i < parameters.size(); ++i) {
    values.push_back(&parameters[i].value());
    ranges.push_back(Range::Of(*values[i]));
    for (const Tensor& state : states[i]) ranges.push_back(Range::Of(state));
  }

  SharedMemory memory;
  std::ranges::sort(ranges, {}, &Range::begin);
  for (const Range& range : ranges) {
    if (memory.written_.empty() || memory.written_.back().end < range.begin) {
      memory.written_.push_back(range);
    }
    Range& last = memory.written_.back();
    last.end = std::max(last.end, range.end);
  }
  if (decays_weights) {
    TANDEM_RETURN_IF_ERROR(
        CheckDisjoint("parameters", values, Repeats::kAllowed));
  } else if (is_linear) {
    return memory;
  }
  absl::flat_hash_map<const void*, size_t> first_at;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i]->numel() == 0) continue;
    const size_t first =
        first_at.try_emplace(values[i]->data(), i).first->second;
    if (first != i && IsSameView(*values[i], *values[first])) {
      memory.ties_.emplace_back(i, first);
    }
  }
  return memory;
}

absl::StatusOr<std::optional<SharedMemory::Gradients>> SharedMemory::Separate(
    absl::Span<const std::optional<Tensor>> gradients) const {
  const auto may_be_written = [this](const std::optional<Tensor>& gradient) {
    return MayBeWritten(gradient);
  };
  if (ties_.empty() && std::ranges::none_of(gradients, may_be_written)) {
    return std::nullopt;
  }
  Gradients separate(gradients.begin(), gradients.end());
  for (std::optional<Tensor>& gradient : separate) {
    if (!MayBeWritten(gradient)) continue;
    // Copy on the gradient's own stream, on which its memory will be written.
    TANDEM_ASSIGN_OR_RETURN(gradient, OpContext::Of(*gradient).Copy(*gradient));
  }
  for (const auto& [later, first] : ties_) {
    if (separate[first] && separate[later]) {
      TANDEM_ASSIGN_OR_RETURN(
          separate[first], SumOfGradients(*separate[first], *separate[later]));
    } else if (separate[later]) {
      separate[first] = separate[later];
    }
    separate[later].reset();
  }
  return std::optional(std::move(separate));
}

SharedMemory::Range SharedMemory::Range::Of(const Tensor& tensor) {
  const auto first = reinterpret_cast<uintptr_t>(tensor.data());
  if (tensor.is_contiguous()) return {first, first + tensor.nbytes()};
  // FootprintOf cannot fail for the layout of a tensor that exists.
  const Footprint footprint =
      *FootprintOf(tensor.shape(), tensor.strides(), tensor.dtype());
  const uintptr_t lowest = first - footprint.bytes_before;
  return {lowest, lowest + footprint.bytes};
}

bool SharedMemory::MayBeWritten(const std::optional<Tensor>& gradient) const {
  if (!gradient) return false;
  const Range range = Range::Of(*gradient);
  // Find the lowest written range that ends above the start of the gradient.
  const auto lowest =
      std::ranges::upper_bound(written_, range.begin, {}, &Range::end);
  return lowest != written_.end() && lowest->begin < range.end;
}

}  // namespace tandem::autograd::internal
