#ifndef TANDEM_C10D_BENCHMARK_PAIR_H_
#define TANDEM_C10D_BENCHMARK_PAIR_H_

#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "benchmark/benchmark.h"
#include "tandem/c10d/c10d.h"

namespace tandem::c10d {

// Creates a group of two in this process, and returns the handles of ranks 0
// and 1. The benchmark's first argument picks the backend: 0 for shm and 1 for
// gloo.
inline std::pair<ProcessGroup, ProcessGroup> NewPair(
    const benchmark::State& state) {
  const auto store = std::make_shared<MemoryStore>();
  const auto join = [&](int rank) {
    return InitProcessGroup(
               {.rank = rank,
                .size = 2,
                .store = store,
                .backend = state.range(0) == 0 ? ShmBackend() : GlooBackend()})
        .value();
  };
  std::optional<ProcessGroup> second;
  std::thread other([&] { second = join(1); });
  ProcessGroup first = join(0);
  other.join();
  return {std::move(first), *std::move(second)};
}

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_BENCHMARK_PAIR_H_
