#ifndef TANDEM_C10D_NCCL_NCCL_H_
#define TANDEM_C10D_NCCL_NCCL_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export

namespace tandem::c10d {

// The backend for tensors on the GPU with the ordinal `device`, which is never
// derived from the rank. docs/c10d.md says what NCCL cannot do.
//
// `network` is for the connections on which ranks compare their calls and learn
// of failures. NCCL's own follow its NCCL_* variables.
BackendFactory NcclBackend(int device, NetworkOptions network = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_NCCL_NCCL_H_
