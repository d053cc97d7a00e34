#include <random>
#include <vector>

#include "benchmark/benchmark.h"
#include "tandem/allocator/caching_allocator.h"

namespace tandem::allocator {
namespace {

// One cached allocation and its release, among range(0) live blocks with holes
// between them.
void AllocateAndFree(benchmark::State& state) {
  const CachingAllocator allocator =
      CachingAllocator::Create(Device::Cpu()).value();
  std::mt19937 random(0);
  std::vector<Storage> live(2 * state.range(0));
  for (Storage& block : live) {
    block = allocator.Allocate(64 + random() % 2048).value();
  }
  for (size_t i = 0; i < live.size(); i += 2) live[i] = Storage();
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(allocator.Allocate(512));
  }
}
BENCHMARK(AllocateAndFree)->Arg(1'000)->Arg(1'000'000);

}  // namespace
}  // namespace tandem::allocator
