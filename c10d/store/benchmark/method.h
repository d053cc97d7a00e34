// The cases with which a TCP store is timed. The benchmarks of Tandem and of
// libtorch share this code, so it depends on neither.
//
// Each case is a template over a `Library`, whose constructor starts a server
// on loopback. Library::Connect() returns a new client, which has Set(key,
// value), Get(key) and Barrier(key, size), and throws on errors.

#ifndef TANDEM_C10D_STORE_BENCHMARK_METHOD_H_
#define TANDEM_C10D_STORE_BENCHMARK_METHOD_H_

#include <sys/resource.h>

#include <chrono>
#include <latch>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "benchmark/benchmark.h"

namespace tandem::c10d {

// Times one client's Get of a 64-byte value.
template <typename Library>
void Get(benchmark::State& state) {
  const Library library;
  auto client = library.Connect();
  const std::string value(64, 'v');
  client.Set("key", value);
  for (auto iteration : state) {
    if (client.Get("key") != value) {
      return state.SkipWithError("the value is wrong");
    }
  }
}

// Times Get while a spinning thread occupies every core, as when ranks are
// training. A thread that yields then loses a whole time slice.
template <typename Library>
void GetOnBusyCores(benchmark::State& state) {
  std::vector<std::jthread> load(std::thread::hardware_concurrency());
  for (std::jthread& thread : load) {
    thread = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    });
  }
  Get<Library>(state);
}

// Times how long state.range(0) clients take to connect and pass one barrier.
// Each client is a thread, whose start and end are not timed.
template <typename Library>
void ConnectAndPassBarrier(benchmark::State& state) {
  const int64_t size = state.range(0);
  for (auto iteration : state) {
    const Library library;
    std::latch go(1);
    std::latch passed(size);
    std::latch timed(1);
    std::vector<std::jthread> clients(size);
    for (std::jthread& thread : clients) {
      thread = std::jthread([&] {
        go.wait();
        auto client = library.Connect();
        client.Barrier("all", size);
        passed.count_down();
        timed.wait();
      });
    }
    const auto start = std::chrono::steady_clock::now();
    go.count_down();
    passed.wait();
    const std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    timed.count_down();
    state.SetIterationTime(time.count());
  }
}

// Registers all cases for `Library`, and raises the limit on descriptors to fit
// their clients. Returns true, so that it can initialise a global.
template <typename Library>
bool RegisterStoreCases() {
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
  benchmark::RegisterBenchmark("Get", Get<Library>)->UseRealTime();
  benchmark::RegisterBenchmark("GetOnBusyCores", GetOnBusyCores<Library>)
      ->UseRealTime();
  benchmark::RegisterBenchmark("ConnectAndPassBarrier",
                               ConnectAndPassBarrier<Library>)
      ->Arg(1000)
      ->Iterations(3)
      ->UseManualTime();
  return true;
}

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_BENCHMARK_METHOD_H_
