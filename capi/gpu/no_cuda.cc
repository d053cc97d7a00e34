#include "tandem/capi/gpu/gpu.h"

namespace tandem::capi {

absl::StatusOr<Stream> OpenCudaStream(int /*device*/, void* /*cuda_stream*/) {
  return absl::UnimplementedError(
      "Tandem was built without CUDA: install the CUDA 13 toolkit, or set "
      "CUDA_HOME to it, and build Tandem again");
}

}  // namespace tandem::capi
