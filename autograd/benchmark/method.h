// The benchmark of a chain of one-element operations, which measures the
// overhead of one node. Tandem and libtorch share this code.
//
// `Library` supplies the static functions Parameter(float), Constant(float),
// Backward(y) and Gradient(x), and its values support + and *. The chain starts
// from a parameter and repeats y = y + c or y = y * c. Times are for a whole
// chain, forward or backward, and exclude freeing the graph.

#ifndef TANDEM_AUTOGRAD_BENCHMARK_METHOD_H_
#define TANDEM_AUTOGRAD_BENCHMARK_METHOD_H_

#include <chrono>
#include <cstdint>

#include "benchmark/benchmark.h"

namespace tandem::autograd {

enum class Operator { kAdd, kMultiply };
enum class Direction { kForward, kBackward };

// Times one direction of a chain of state.range(0) operations.
template <typename Library, Operator kOperator, Direction kDirection>
void TimeChain(benchmark::State& state) {
  using Clock = std::chrono::steady_clock;
  const auto c = Library::Constant(1);
  for (auto iteration : state) {
    const auto x = Library::Parameter(2);
    const Clock::time_point start = Clock::now();
    auto y = x;
    for (int64_t i = 0; i < state.range(0); ++i) {
      y = kOperator == Operator::kAdd ? y + c : y * c;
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

// Registers every case for `Library`. Returns true, so that the call can
// initialise a static variable.
template <typename Library>
bool RegisterChains() {
  const auto add = [](const char* name, void (*run)(benchmark::State&)) {
    benchmark::RegisterBenchmark(name, run)
        ->Arg(1000)
        ->Arg(1'000'000)
        ->UseManualTime();
  };
  add("ForwardAdd", TimeChain<Library, Operator::kAdd, Direction::kForward>);
  add("ForwardMultiply",
      TimeChain<Library, Operator::kMultiply, Direction::kForward>);
  add("BackwardAdd", TimeChain<Library, Operator::kAdd, Direction::kBackward>);
  add("BackwardMultiply",
      TimeChain<Library, Operator::kMultiply, Direction::kBackward>);
  return true;
}

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_BENCHMARK_METHOD_H_
