#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_MEMORY_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_MEMORY_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "tandem/autograd/ops/op_context.h"

namespace tandem::autograd::ddp {

// Allocates a bucket of `count` elements on the stream of `parameter_context`.
// It prefers the memory of `group_allocator`, which the backend can reduce in
// place, and falls back on the parameter's allocator.
//
// A bucket holds the group's memory only for itself, and only while it lives.
// Results that are computed from it come from the parameter's allocator, and
// dropping its last view trims the group's allocator. A bucket of less than
// 256 KiB leaves the trimming to the caller.
absl::StatusOr<Tensor> AllocateBucket(int64_t count, DType dtype,
                                      const OpContext& parameter_context,
                                      const Allocator& group_allocator);

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_BUCKET_MEMORY_H_
