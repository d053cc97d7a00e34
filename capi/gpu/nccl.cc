#include "tandem/c10d/nccl/nccl.h"

#include "tandem/capi/gpu/gpu.h"

namespace tandem::capi {

absl::StatusOr<c10d::BackendFactory> NcclBackendOn(int device) {
  return c10d::NcclBackend(device);
}

}  // namespace tandem::capi
