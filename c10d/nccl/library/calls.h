// How each operation is made of NCCL's calls.

#ifndef TANDEM_C10D_NCCL_LIBRARY_CALLS_H_
#define TANDEM_C10D_NCCL_LIBRARY_CALLS_H_

#include "absl/status/status.h"
#include "tandem/c10d/nccl/library/communicator.h"
#include "tandem/c10d/operation.h"
#include "tandem/core/storage.h"

namespace tandem::c10d::nccl {

// As in Backend.
absl::Status Supports(const Operation& operation);

// Launches it on the stream of `token`, a byte that a barrier may overwrite.
absl::Status Launch(const Operation& operation, const Storage& token,
                    const Communicator& communicator);

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_LIBRARY_CALLS_H_
