// What the allocator's unit tests share.

#ifndef TANDEM_ALLOCATOR_TESTING_HELPERS_H_
#define TANDEM_ALLOCATOR_TESTING_HELPERS_H_

#include <cstddef>
#include <utility>

#include "tandem/allocator/caching_allocator.h"

namespace tandem::allocator {

inline constexpr size_t kMiB = 1 << 20;

// Returns an allocator for the CPU. `options` must be valid.
inline CachingAllocator NewCpuAllocator(Options options = {}) {
  return CachingAllocator::Create(Device::Cpu(), std::move(options)).value();
}

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_TESTING_HELPERS_H_
