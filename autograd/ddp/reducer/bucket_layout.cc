#include "tandem/autograd/ddp/reducer/bucket_layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// A bucket, before it has memory.
struct Draft {
  const GradientForm* first;
  std::vector<int64_t> members;
  int64_t count = 0;  // Of elements.
  size_t last_position = 0;
};

// The elements that a gradient takes up, so that the next starts a cache line.
int64_t PaddedCount(const GradientForm& form) {
  const auto per_line = static_cast<int64_t>(64 / SizeOf(form.dtype));
  const int64_t count = std::reduce(form.shape.begin(), form.shape.end(),
                                    int64_t{1}, std::multiplies());
  return (count + per_line - 1) / per_line * per_line;
}

absl::StatusOr<Tensor> Allocate(const Draft& draft, const Allocator& shared) {
  const OpContext& home = draft.first->op_context;
  const DType dtype = draft.first->dtype;
  const Device device = home.stream.device();
  if (shared.device() == device) {
    return OpContext{home.stream, shared}.New({draft.count}, dtype);
  }
  if (!shared.device().is_cpu() || !device.has_host_memory()) {
    return home.New({draft.count}, dtype);
  }
  // Host streams can work in the CPU's memory.
  TANDEM_ASSIGN_OR_RETURN(const Tensor block,
                          Tensor::Empty({draft.count}, dtype, shared));
  return Tensor::View(
      Storage::Wrap(
          block.data(), block.nbytes(), [block] {}, home.stream),
      block.shape(), dtype);
}

}  // namespace

absl::StatusOr<BucketLayout> BucketLayout::Create(
    absl::Span<const GradientForm> forms, absl::Span<const int64_t> order,
    size_t bucket_bytes, const Allocator& shared) {
  std::vector<Draft> drafts;
  std::vector<size_t> open;
  for (size_t position = 0; position < order.size(); ++position) {
    const GradientForm& form = forms[order[position]];
    auto fitting = std::ranges::find_if(open, [&](size_t index) {
      const GradientForm& first = *drafts[index].first;
      return first.dtype == form.dtype && first.op_context.stream.device() ==
                                              form.op_context.stream.device();
    });
    if (fitting == open.end()) {
      fitting = open.insert(open.end(), drafts.size());
      drafts.push_back({&form});
    }
    Draft& draft = drafts[*fitting];
    draft.members.push_back(order[position]);
    draft.count += PaddedCount(form);
    draft.last_position = position;
    if (draft.count * SizeOf(form.dtype) >= bucket_bytes) open.erase(fitting);
  }
  std::ranges::sort(drafts, {}, &Draft::last_position);

  BucketLayout layout = {.views = std::vector<Tensor>(forms.size()),
                         .bucket_of = std::vector<size_t>(forms.size())};
  for (const Draft& draft : drafts) {
    TANDEM_ASSIGN_OR_RETURN(const Tensor bucket, Allocate(draft, shared));
    TANDEM_RETURN_IF_ERROR(
        kernels::CombineUnchecked(bucket, {}, 0, bucket.storage().stream()));
    size_t offset = 0;
    for (const int64_t member : draft.members) {
      const GradientForm& form = forms[member];
      TANDEM_ASSIGN_OR_RETURN(
          layout.views[member],
          Tensor::View(bucket.storage(), form.shape, {}, offset, form.dtype));
      layout.bucket_of[member] = layout.buckets.size();
      offset += PaddedCount(form) * SizeOf(form.dtype);
    }
    layout.buckets.push_back(bucket);
    layout.sizes.push_back(draft.members.size());
  }
  return layout;
}

}  // namespace tandem::autograd::ddp
