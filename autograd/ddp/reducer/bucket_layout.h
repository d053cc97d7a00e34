#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_LAYOUT_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_LAYOUT_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ops/op_context.h"

namespace tandem::autograd::ddp {

// The shape and type of a parameter, and so of its gradient.
struct GradientSpec {
  Dims shape;
  DType dtype;
  OpContext op_context;  // The parameter's stream and allocator.
};

// The buckets of a reducer, and where each gradient lies in them. A bucket is
// one flat tensor, and each gradient is a view of a part of it.
struct BucketLayout {
  using ViewCallback =
      absl::FunctionRef<absl::Status(size_t index, const Tensor& view)>;

  // Assigns the gradients to buckets in `order`, which lists every index of
  // `specs` once, and allocates the buckets as zeros. A bucket holds one type
  // on one device, and takes no more gradients once it has `bucket_bytes`. Its
  // memory comes from `group_allocator` if its device can use that.
  //
  // Calls `on_view` with each gradient's view before it allocates the next
  // bucket, so that the caller can release an older layout as this one grows.
  static absl::StatusOr<BucketLayout> Create(
      absl::Span<const GradientSpec> specs, absl::Span<const int64_t> order,
      size_t bucket_bytes, const Allocator& group_allocator,
      ViewCallback on_view);

  // Returns the index of the bucket in which `tensor` lies, if there is one.
  std::optional<size_t> BucketHolding(const Tensor& tensor) const;

  // The buckets, in the order in which they are expected to become full.
  std::vector<Tensor> buckets;

  std::vector<size_t> num_gradients;  // Indexed by bucket.
  std::vector<Tensor> views;          // Indexed by gradient.
  std::vector<size_t> bucket_of;      // Indexed by gradient.

  // The index of each bucket that is not empty, by the address of its start.
  std::map<const std::byte*, size_t> bucket_by_address;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_LAYOUT_H_
