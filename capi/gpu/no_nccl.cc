#include "tandem/capi/gpu/gpu.h"

namespace tandem::capi {

absl::StatusOr<c10d::BackendFactory> NcclBackendOn(int /*device*/) {
  return absl::UnimplementedError(
      "Tandem was built without NCCL: install the CUDA 13 toolkit and NCCL's "
      "header, and build Tandem again");
}

}  // namespace tandem::capi
