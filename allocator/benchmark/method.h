// The allocator's benchmarks. They are templates, so that Tandem and libtorch
// (tools/peers/libtorch/allocator.cc) run the same code.
//
// `Library` adapts one allocator. It is default-constructible, and has:
//
//   using Block = ...;  // Owns an allocation; empty by default.
//   Block Allocate(size_t bytes) const;
//   static void* DataOf(const Block& block);

#ifndef TANDEM_ALLOCATOR_BENCHMARK_METHOD_H_
#define TANDEM_ALLOCATOR_BENCHMARK_METHOD_H_

#include <cstddef>
#include <random>
#include <vector>

#include "benchmark/benchmark.h"

namespace tandem::allocator {

// Fragments the allocator: leaves `count` live blocks of 64 bytes to 2 KiB,
// with holes between them. The blocks live as long as the returned vector.
template <typename Library>
std::vector<typename Library::Block> AllocateScatteredBlocks(
    const Library& library, size_t count) {
  std::mt19937 random(0);
  std::vector<typename Library::Block> blocks(2 * count);
  for (auto& block : blocks) block = library.Allocate(64 + random() % 2048);
  for (size_t i = 0; i < blocks.size(); i += 2) blocks[i] = {};
  return blocks;
}

// Times one cached allocation of 512 bytes and its free, while state.range(0)
// other blocks are live.
template <typename Library>
void AllocateAndFree(benchmark::State& state) {
  const Library library;
  const auto live = AllocateScatteredBlocks(library, state.range(0));
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(library.Allocate(512));
  }
}

// Times replacing a random one of 16 blocks with a new block of 64 bytes to 64
// KiB, while state.range(0) other blocks are live.
template <typename Library>
void ReplaceOneOfMany(benchmark::State& state) {
  const Library library;
  const auto live = AllocateScatteredBlocks(library, state.range(0));
  std::vector<typename Library::Block> recent(16);
  std::mt19937 random(1);
  // Draw the sizes in advance, so that the generator is not timed.
  std::vector<size_t> sizes(1024);
  for (size_t& size : sizes) {
    size = 64 + random() % (size_t{64} << random() % 11);
  }
  size_t next = 0;
  for ([[maybe_unused]] auto iteration : state) {
    const size_t bytes = sizes[next++ % 1024];
    recent[bytes % 16] = library.Allocate(bytes);
  }
}

// Times allocating 64 MiB, writing to each page, and freeing the block.
template <typename Library>
void AllocateTouchAndFree(benchmark::State& state) {
  constexpr size_t kBytes = size_t{64} << 20;
  const Library library;
  for ([[maybe_unused]] auto iteration : state) {
    const auto block = library.Allocate(kBytes);
    auto* data = static_cast<volatile char*>(Library::DataOf(block));
    for (size_t offset = 0; offset < kBytes; offset += 4096) data[offset] = 1;
  }
}

}  // namespace tandem::allocator

// Registers the benchmarks above for `Library`, under names that are the same
// for every library.
#define TANDEM_ALLOCATOR_BENCHMARKS(Library)                    \
  BENCHMARK(::tandem::allocator::AllocateAndFree<Library>)      \
      ->Name("AllocateAndFree")                                 \
      ->Arg(0)                                                  \
      ->Arg(1'000)                                              \
      ->Arg(1'000'000);                                         \
  BENCHMARK(::tandem::allocator::ReplaceOneOfMany<Library>)     \
      ->Name("ReplaceOneOfMany")                                \
      ->Arg(1'000)                                              \
      ->Arg(1'000'000);                                         \
  BENCHMARK(::tandem::allocator::AllocateTouchAndFree<Library>) \
      ->Name("AllocateTouchAndFree")

#endif  // TANDEM_ALLOCATOR_BENCHMARK_METHOD_H_
