#ifndef TANDEM_CORE_CUDA_MEMORY_MEMORY_H_
#define TANDEM_CORE_CUDA_MEMORY_MEMORY_H_

#include <memory>

#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/device_memory.h"

namespace tandem::cuda {

// Returns the source of a GPU's memory. It makes backings from virtual memory,
// which can be shared between processes, from cuMemAlloc, and from pinned host
// memory.
std::unique_ptr<internal::DeviceMemory> NewGpuMemory(Context& context);

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_MEMORY_MEMORY_H_
