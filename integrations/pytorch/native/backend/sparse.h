#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_SPARSE_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_SPARSE_H_

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "tandem/integrations/pytorch/native/backend/call.h"

namespace tandem::pytorch {

// Makes `call` replace the sparse COO `tensor` with its sum or average over all
// ranks, which is coalesced and the same on each.
//
// Every rank gathers all the entries, and adds them up itself. The gather needs
// each rank's number of entries, so this function blocks until all ranks have
// called it. Gathering from a callback would spare that wait, but other
// collectives could then come in between, in a different order on each rank.
void AllReduceSparse(Call& call, const at::Tensor& tensor,
                     const c10d::ReduceOp& op);

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_SPARSE_H_
