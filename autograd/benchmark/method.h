// How a chain of one-element operations is timed, for Tandem and libtorch
// alike.
//
// A library supplies `Parameter()`, `Constant()`, `Backward(y)`, `Gradient(x)`
// and the operators + and *. The chain is y = y + c or y = y * c, from a
// parameter. Times are for a whole chain; freeing the graph is in neither.

#ifndef TANDEM_AUTOGRAD_BENCHMARK_METHOD_H_
#define TANDEM_AUTOGRAD_BENCHMARK_METHOD_H_

#include <chrono>
#include <cstdint>

#include "benchmark/benchmark.h"

namespace tandem::autograd {

enum class Link { kAdd, kMultiply };
enum class Direction { kForward, kBackward };

template <typename Library, Link kLink, Direction kDirection>
void Chain(benchmark::State& state) {
  using Clock = std::chrono::steady_clock;
  const auto c = Library::Constant(1);
  for (auto iteration : state) {
    const auto x = Library::Parameter(2);
    const Clock::time_point start = Clock::now();
    auto y = x;
    for (int64_t i = 0; i < state.range(0); ++i) {
      y = kLink == Link::kAdd ? y + c : y * c;
    }
    const Clock::time_point middle = Clock::now();
    Library::Backward(y);
    const std::chrono::duration<double> time = kDirection == Direction::kForward
                                                   ? middle - start
                                                   : Clock::now() - middle;
    state.SetIterationTime(time.count());
    if (Library::Gradient(x) != 1) {
      return state.SkipWithError("the gradient is wrong");
    }
  }
}

template <typename Library>
bool RegisterChains() {
  const auto add = [](const char* name, void (*run)(benchmark::State&)) {
    benchmark::RegisterBenchmark(name, run)
        ->Arg(1000)
        ->Arg(1'000'000)
        ->UseManualTime();
  };
  add("ForwardAdd", Chain<Library, Link::kAdd, Direction::kForward>);
  add("ForwardMultiply", Chain<Library, Link::kMultiply, Direction::kForward>);
  add("BackwardAdd", Chain<Library, Link::kAdd, Direction::kBackward>);
  add("BackwardMultiply",
      Chain<Library, Link::kMultiply, Direction::kBackward>);
  return true;
}

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_BENCHMARK_METHOD_H_
