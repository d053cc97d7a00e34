#ifndef TANDEM_CORE_CUDA_MEMORY_MEMORY_H_
#define TANDEM_CORE_CUDA_MEMORY_MEMORY_H_

#include <memory>

#include "tandem/core/cuda/driver/context.h"
#include "tandem/core/device_memory.h"

namespace tandem::cuda {

// The memory of a GPU: virtual, from cuMemAlloc, pinned and shared.
std::unique_ptr<internal::DeviceMemory> NewGpuMemory(Context& context);

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_MEMORY_MEMORY_H_
