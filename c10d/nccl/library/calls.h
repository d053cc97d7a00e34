// Translates Tandem's operations into NCCL calls.

#ifndef TANDEM_C10D_NCCL_LIBRARY_CALLS_H_
#define TANDEM_C10D_NCCL_LIBRARY_CALLS_H_

#include "absl/status/status.h"
#include "tandem/c10d/nccl/library/communicator.h"
#include "tandem/c10d/operation.h"
#include "tandem/core/storage.h"

namespace tandem::c10d::nccl {

// Returns Unimplemented if NCCL cannot run `operation`: a transfer with a tag,
// a receive from any rank, or a reduction that NCCL lacks for the element type.
absl::Status Supports(const Operation& operation);

// Makes the NCCL calls for `operation`, which must be supported, on its capture
// stream or else on the stream of `barrier_buffer`. That buffer is one byte
// that a barrier may overwrite. The calls are on the stream only once
// Communicator::Poll returns kIdle.
void Launch(const Operation& operation, const Storage& barrier_buffer,
            Communicator& communicator);

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_CALLS_H_
