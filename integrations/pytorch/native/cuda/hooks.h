// The functions that CUDAPluggableAllocator looks up by name and calls. Unlike
// those of the C ABI they throw, since PyTorch does not check their results.

#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_CUDA_HOOKS_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_CUDA_HOOKS_H_

#include <cstddef>

#include "tandem/tandem.h"

namespace tandem::pytorch {

#pragma GCC visibility push(default)
extern "C" {
void* TandemCudaAllocate(size_t bytes, int device, void* cuda_stream);
void TandemCudaFree(void* address, size_t bytes, int device, void* cuda_stream);
void TandemCudaRecordStream(void* address, void* cuda_stream);
void TandemCudaEmptyCache();
}
#pragma GCC visibility pop

// Returns the counters of the allocator behind those functions on one GPU.
tandem_memory_stats CudaMemoryStats(int device);

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_CUDA_HOOKS_H_
