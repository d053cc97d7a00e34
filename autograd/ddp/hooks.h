// Other ways to average a bucket of gradients.

#ifndef TANDEM_AUTOGRAD_DDP_HOOKS_H_
#define TANDEM_AUTOGRAD_DDP_HOOKS_H_

#include <cstddef>
#include <functional>

#include "tandem/c10d/process_group.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::ddp {

struct Bucket {
  // Its place in the step. Buckets are laid out anew after the first step.
  size_t index;
  // This rank's gradients, and zeros between them, in one dimension.
  Tensor values;
};

// Ends in the bucket's average over all the group's ranks: in its `values`, or
// in a tensor like it. Each is ready on the stream of its memory.
//
// It is called, on any thread, once the last bucket's future is final. So it
// may chain any number of collectives. Its error or exception fails the group.
using CommunicationHook =
    std::function<Future<Tensor>(const c10d::ProcessGroup&, const Bucket&)>;

// These send half the bytes of float32. Float16 overflows beyond 65,504;
// bfloat16 keeps 8 bits.
Future<Tensor> CompressToFloat16(const c10d::ProcessGroup& group,
                                 const Bucket& bucket);
Future<Tensor> CompressToBFloat16(const c10d::ProcessGroup& group,
                                  const Bucket& bucket);

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_HOOKS_H_
