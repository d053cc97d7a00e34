// A stand-in for the CUDA runtime, which cannot run on the double because it
// talks to the driver through private tables. It provides the functions that
// the GPU benchmark calls, on GPU 0, so that tests can run the benchmark's
// code. The times that the benchmark then reports mean nothing.

#include <cuda_runtime_api.h>

#include "tandem/core/cuda/driver/context.h"

namespace {

using tandem::cuda::Context;
using tandem::cuda::Driver;

// Calls a function of the driver in the primary context of GPU 0.
template <typename F, typename... Args>
cudaError_t Forward(F Driver::* function, Args... arguments) {
  static Context& context =
      *Context::Open(*Driver::Load().value(), 0).value().release();
  return static_cast<cudaError_t>(context.Call(function, arguments...));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return Forward(&Driver::cuMemAlloc, reinterpret_cast<CUdeviceptr*>(data),
                 bytes);
}

cudaError_t cudaFree(void* data) {
  return Forward(&Driver::cuMemFree, tandem::cuda::ToDevicePointer(data));
}

cudaError_t cudaMallocAsync(void** data, size_t bytes,
                            cudaStream_t /*stream*/) {
  return cudaMalloc(data, bytes);
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  Forward(&Driver::cuStreamSynchronize, stream);
  return cudaFree(data);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int /*device*/) {
  *pool = nullptr;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/,
                                    cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
