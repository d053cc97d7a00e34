// Runs the benchmarks of method.h on Tandem's CachingAllocator, on the CPU.

#include "allocator/benchmark/method.h"
#include "tandem/allocator/caching_allocator.h"

namespace tandem::allocator {
namespace {

// Adapts a CachingAllocator to the interface that method.h describes.
struct Tandem {
  using Block = Storage;

  Block Allocate(size_t bytes) const {
    return allocator.Allocate(bytes).value();
  }
  static void* DataOf(const Block& block) { return block.data(); }

  CachingAllocator allocator = CachingAllocator::Create(Device::Cpu()).value();
};

TANDEM_ALLOCATOR_BENCHMARKS(Tandem);

}  // namespace
}  // namespace tandem::allocator
