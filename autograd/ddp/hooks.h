// Communication hooks, which replace the allreduce that averages a bucket of
// gradients. See ReducerOptions::hook.

#ifndef TANDEM_AUTOGRAD_DDP_HOOKS_H_
#define TANDEM_AUTOGRAD_DDP_HOOKS_H_

#include <cstddef>
#include <functional>

#include "tandem/c10d/process_group.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::ddp {

// A group of gradients that are averaged together.
struct Bucket {
  // The bucket's position in the step. The buckets are laid out again after the
  // first step, so an index may then stand for other gradients.
  size_t index;
  // This rank's gradients as one vector, with zeros as padding between them.
  Tensor values;
};

// Returns a future of the bucket's average over all the group's ranks, either
// in `values` itself or in a tensor of the same shape, type and device,
// which may overlap `values`.
// `values` is ready on the stream of its memory, and the result must be ready
// on its own.
//
// The hook is called, on any thread, only once the previous bucket's future is
// final, so it may chain any number of collectives. An error or an exception
// from it fails the group.
using CommunicationHook =
    std::function<Future<Tensor>(const c10d::ProcessGroup&, const Bucket&)>;

// CompressToFloat16 and CompressToBFloat16 are hooks that average in a 16-bit
// type, and so send half the bytes of float32. Float16 overflows beyond 65,504;
// bfloat16 keeps only 8 significant bits.
Future<Tensor> CompressToFloat16(const c10d::ProcessGroup& group,
                                 const Bucket& bucket);
Future<Tensor> CompressToBFloat16(const c10d::ProcessGroup& group,
                                  const Bucket& bucket);

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_HOOKS_H_
