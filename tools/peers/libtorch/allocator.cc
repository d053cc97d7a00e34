// Runs the allocator's benchmarks (allocator/benchmark/method.h) on libtorch's
// CPU allocator, for `tools/compare allocator`.

#include <c10/core/CPUAllocator.h>

#include "tandem/allocator/benchmark/method.h"

namespace {

// Adapts libtorch's allocator to the interface that the benchmarks expect.
struct Libtorch {
  using Block = c10::DataPtr;

  Block Allocate(size_t bytes) const { return allocator->allocate(bytes); }
  static void* DataOf(const Block& block) { return block.get(); }

  c10::Allocator* allocator = c10::GetCPUAllocator();
};

TANDEM_ALLOCATOR_BENCHMARKS(Libtorch);

}  // namespace

BENCHMARK_MAIN();
