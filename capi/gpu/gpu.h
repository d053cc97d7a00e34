// The C ABI's access to GPUs. libtandem.so loads the driver and NCCL only when
// they are used, but building that code takes the CUDA toolkit and NCCL's
// header. A build without one of those has a function that says so instead.

#ifndef TANDEM_CAPI_GPU_GPU_H_
#define TANDEM_CAPI_GPU_GPU_H_

#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/core/device.h"

namespace tandem::capi {

// Wraps `cuda_stream`, a cudaStream_t of the GPU `device`. Null gives that
// GPU's default stream.
absl::StatusOr<Stream> OpenCudaStream(int device, void* cuda_stream);

// Returns the factory of the nccl backend on the GPU `device`.
absl::StatusOr<c10d::BackendFactory> NcclBackendOn(int device);

}  // namespace tandem::capi

#endif  // TANDEM_CAPI_GPU_GPU_H_
