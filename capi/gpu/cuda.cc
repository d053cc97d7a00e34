#include "tandem/core/cuda/cuda.h"

#include "tandem/capi/gpu/gpu.h"
#include "tandem/core/status.h"

namespace tandem::capi {

absl::StatusOr<Stream> OpenCudaStream(int device, void* cuda_stream) {
  TANDEM_ASSIGN_OR_RETURN(const Device gpu, cuda::OpenDevice(device));
  if (cuda_stream == nullptr) return gpu.default_stream();
  return cuda::WrapStream(gpu, static_cast<CUstream_st*>(cuda_stream));
}

}  // namespace tandem::capi
