#ifndef TANDEM_C10D_NCCL_NCCL_H_
#define TANDEM_C10D_NCCL_NCCL_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export

namespace tandem::c10d {

// Returns a factory for the backend that runs over NCCL, for tensors on the GPU
// with the ordinal `device`. The device is never derived from the rank.
// docs/guides/process-groups.md lists the operations that NCCL cannot do.
//
// `network` applies to Tandem's own connections, on which ranks compare their
// calls and learn of failures. NCCL's connections follow its NCCL_* environment
// variables.
BackendFactory NcclBackend(int device, NetworkOptions network = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_NCCL_NCCL_H_
