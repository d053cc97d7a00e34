#include "tandem/autograd/ddp/reducer/bucket_layout.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>

#include "tandem/autograd/ddp/reducer/bucket_memory.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// A bucket whose gradients are being chosen, and which has no memory yet.
struct PlannedBucket {
  const GradientSpec* first;     // Gives the bucket its type and device.
  std::vector<int64_t> members;  // The indices of its gradients.
  int64_t count = 0;             // Its elements, with padding.
  size_t last_position = 0;      // Where its last gradient comes in the order.
};

// Returns the number of elements that a gradient takes up in a bucket: its own,
// rounded up so that the next gradient starts a 64-byte cache line.
int64_t PaddedCount(const GradientSpec& spec) {
  const auto per_line = static_cast<int64_t>(64 / SizeOf(spec.dtype));
  const int64_t count = std::reduce(spec.shape.begin(), spec.shape.end(),
                                    int64_t{1}, std::multiplies());
  return (count + per_line - 1) / per_line * per_line;
}

}  // namespace

absl::StatusOr<BucketLayout> BucketLayout::Create(
    absl::Span<const GradientSpec> specs, absl::Span<const int64_t> order,
    size_t bucket_bytes, const Allocator& group_allocator,
    ViewCallback on_view) {
  std::vector<PlannedBucket> plans;
  // The buckets that still take gradients: at most one for each type and
  // device.
  std::vector<size_t> open_plans;
  for (size_t position = 0; position < order.size(); ++position) {
    const GradientSpec& spec = specs[order[position]];
    auto fitting = std::ranges::find_if(open_plans, [&](size_t index) {
      const GradientSpec& first = *plans[index].first;
      return first.dtype == spec.dtype && first.op_context.stream.device() ==
                                              spec.op_context.stream.device();
    });
    if (fitting == open_plans.end()) {
      fitting = open_plans.insert(open_plans.end(), plans.size());
      plans.push_back({&spec});
    }
    PlannedBucket& plan = plans[*fitting];
    plan.members.push_back(order[position]);
    plan.count += PaddedCount(spec);
    plan.last_position = position;
    if (plan.count * SizeOf(spec.dtype) >= bucket_bytes) {
      open_plans.erase(fitting);
    }
  }
  // A bucket becomes full when its last gradient arrives.
  std::ranges::sort(plans, {}, &PlannedBucket::last_position);

  BucketLayout layout = {.views = std::vector<Tensor>(specs.size()),
                         .bucket_of = std::vector<size_t>(specs.size())};
  for (const PlannedBucket& plan : plans) {
    TANDEM_ASSIGN_OR_RETURN(
        const Tensor bucket,
        AllocateBucket(plan.count, plan.first->dtype, plan.first->op_context,
                       group_allocator));
    TANDEM_RETURN_IF_ERROR(
        kernels::CombineUnchecked(bucket, {}, 0, bucket.storage().stream()));
    size_t offset = 0;
    for (const int64_t member : plan.members) {
      const GradientSpec& spec = specs[member];
      TANDEM_ASSIGN_OR_RETURN(
          layout.views[member],
          Tensor::View(bucket.storage(), spec.shape, {}, offset, spec.dtype));
      TANDEM_RETURN_IF_ERROR(on_view(member, layout.views[member]));
      layout.bucket_of[member] = layout.buckets.size();
      offset += PaddedCount(spec) * SizeOf(spec.dtype);
    }
    if (plan.count > 0) {
      layout.bucket_by_address[bucket.data<std::byte>()] =
          layout.buckets.size();
    }
    layout.buckets.push_back(bucket);
    layout.num_gradients.push_back(plan.members.size());
  }
  return layout;
}

std::optional<size_t> BucketLayout::BucketHolding(const Tensor& tensor) const {
  const auto* const address = tensor.data<std::byte>();
  const auto after = bucket_by_address.upper_bound(address);
  if (tensor.numel() == 0 || after == bucket_by_address.begin()) {
    return std::nullopt;
  }
  const auto& [start, index] = *std::prev(after);
  if (std::less()(address, start + buckets[index].nbytes())) return index;
  return std::nullopt;
}

}  // namespace tandem::autograd::ddp
