// The allocator's benchmarks, as templates so that a peer runs the same code.

#ifndef TANDEM_ALLOCATOR_BENCHMARK_METHOD_H_
#define TANDEM_ALLOCATOR_BENCHMARK_METHOD_H_

#include <cstddef>
#include <random>
#include <vector>

#include "benchmark/benchmark.h"

namespace tandem::allocator {

// Leaves `count` live blocks of 64 bytes to 2 KiB, with holes between them.
template <typename Contestant>
std::vector<typename Contestant::Block> Scatter(const Contestant& contestant,
                                                size_t count) {
  std::mt19937 random(0);
  std::vector<typename Contestant::Block> blocks(2 * count);
  for (auto& block : blocks) block = contestant.Allocate(64 + random() % 2048);
  for (size_t i = 0; i < blocks.size(); i += 2) blocks[i] = {};
  return blocks;
}

// One cached allocation of 512 bytes and its release, among range(0) blocks.
template <typename Contestant>
void AllocateAndFree(benchmark::State& state) {
  const Contestant contestant;
  const auto live = Scatter(contestant, state.range(0));
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(contestant.Allocate(512));
  }
}

// The same with sizes of 64 bytes to 64 KiB, and 16 blocks in flight, of which
// a random one is replaced.
template <typename Contestant>
void ReplaceOneOfMany(benchmark::State& state) {
  const Contestant contestant;
  const auto live = Scatter(contestant, state.range(0));
  std::vector<typename Contestant::Block> recent(16);
  std::mt19937 random(1);
  std::vector<size_t> choices(1024);
  for (size_t& choice : choices) {
    choice = 64 + random() % (size_t{64} << random() % 11);
  }
  size_t next = 0;
  for ([[maybe_unused]] auto iteration : state) {
    const size_t bytes = choices[next++ % 1024];
    recent[bytes % 16] = contestant.Allocate(bytes);
  }
}

// Allocates 64 MiB, writes to each page, and frees it.
template <typename Contestant>
void AllocateTouchAndFree(benchmark::State& state) {
  constexpr size_t kBytes = size_t{64} << 20;
  const Contestant contestant;
  for ([[maybe_unused]] auto iteration : state) {
    const auto block = contestant.Allocate(kBytes);
    auto* data = static_cast<volatile char*>(Contestant::DataOf(block));
    for (size_t offset = 0; offset < kBytes; offset += 4096) data[offset] = 1;
  }
}

}  // namespace tandem::allocator

#define TANDEM_ALLOCATOR_BENCHMARKS(Contestant)                    \
  BENCHMARK(::tandem::allocator::AllocateAndFree<Contestant>)      \
      ->Name("AllocateAndFree")                                    \
      ->Arg(0)                                                     \
      ->Arg(1'000)                                                 \
      ->Arg(1'000'000);                                            \
  BENCHMARK(::tandem::allocator::ReplaceOneOfMany<Contestant>)     \
      ->Name("ReplaceOneOfMany")                                   \
      ->Arg(1'000)                                                 \
      ->Arg(1'000'000);                                            \
  BENCHMARK(::tandem::allocator::AllocateTouchAndFree<Contestant>) \
      ->Name("AllocateTouchAndFree")

#endif  // TANDEM_ALLOCATOR_BENCHMARK_METHOD_H_
