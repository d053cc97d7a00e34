#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_LAYOUT_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_LAYOUT_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ops/op_context.h"

namespace tandem::autograd::ddp {

// What a parameter's gradient is like.
struct GradientForm {
  Dims shape;
  DType dtype;
  OpContext op_context;  // The parameter's.
};

// Gradients, as views of a few large buckets.
struct BucketLayout {
  // Fills buckets of zeros in `order`, a list of all the indices. A bucket has
  // one type and device, and is closed once it has `bucket_bytes`. It is in
  // `shared` memory if its device can use that.
  static absl::StatusOr<BucketLayout> Create(
      absl::Span<const GradientForm> forms, absl::Span<const int64_t> order,
      size_t bucket_bytes, const Allocator& shared);

  std::vector<Tensor> buckets;  // In the order in which they should fill up.
  std::vector<size_t> sizes;    // Of each, in gradients.
  std::vector<Tensor> views;    // By gradient, as is the next.
  std::vector<size_t> bucket_of;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_LAYOUT_H_
