// Measures the latency of a barrier and of Grow, and the CPU load of a group
// that is idle or waiting. The group has two ranks, which are threads of this
// process. Each benchmark's argument picks the backend: 0 for shm and 1 for
// gloo.
// //tools/collective_bench measures every operation, between processes.

#include <ctime>
#include <thread>

#include "absl/time/clock.h"
#include "benchmark/benchmark.h"
#include "c10d/benchmark/pair.h"
#include "tandem/c10d/c10d.h"

namespace tandem::c10d {
namespace {

// Measures the time to issue a barrier and wait for it.
void Barrier(benchmark::State& state) {
  const auto groups = NewPair(state);
  const std::jthread other([&] {
    for (int64_t i = 0; i < state.max_iterations; ++i) {
      groups.second.Barrier().Wait().IgnoreError();
    }
  });
  for (auto iteration : state) {
    if (!groups.first.Barrier().Wait().ok()) {
      return state.SkipWithError("the barrier failed");
    }
  }
}
BENCHMARK(Barrier)->Arg(0)->Arg(1)->UseRealTime();

// Measures the time of a Grow while no process waits to join.
void GrowWithNoJoiner(benchmark::State& state) {
  const auto groups = NewPair(state);
  const std::jthread other([&] {
    for (int64_t i = 0; i < state.max_iterations; ++i) {
      groups.second.Grow().IgnoreError();
    }
  });
  for (auto iteration : state) {
    if (!groups.first.Grow().ok()) return state.SkipWithError("Grow failed");
  }
}
BENCHMARK(GrowWithNoJoiner)->Arg(0)->Arg(1)->UseRealTime();

// Sleeps, and reports the percentage of a core that the whole process uses
// meanwhile. It skips the first few milliseconds, in which threads still spin.
void MeasureLoad(benchmark::State& state) {
  const absl::Duration span = absl::Milliseconds(500);
  absl::SleepFor(absl::Milliseconds(5));
  for (auto iteration : state) {
    const std::clock_t start = std::clock();
    absl::SleepFor(span);
    state.counters["percent_of_a_core"] =
        100.0 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC /
        absl::ToDoubleSeconds(span);
  }
}

// Measures the load of a group that has been used and has nothing pending.
void IdleGroup(benchmark::State& state) {
  const auto [first, second] = NewPair(state);
  if (!JoinAll({first.Barrier(), second.Barrier()}).Wait().ok()) {
    return state.SkipWithError("the barrier failed");
  }
  MeasureLoad(state);
}
BENCHMARK(IdleGroup)->Arg(0)->Arg(1)->Iterations(1)->UseRealTime();

// Measures the load of a rank that waits in a barrier for a late peer.
void WaitingRank(benchmark::State& state) {
  const auto groups = NewPair(state);
  const std::jthread waiter(
      [&] { groups.second.Barrier().Wait().IgnoreError(); });
  MeasureLoad(state);
  if (!groups.first.Barrier().Wait().ok()) {
    state.SkipWithError("the barrier failed");
  }
}
BENCHMARK(WaitingRank)->Arg(0)->Arg(1)->Iterations(1)->UseRealTime();

}  // namespace
}  // namespace tandem::c10d
