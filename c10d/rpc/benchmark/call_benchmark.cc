// Times calls between two agents in one process. //tools/rpc_bench times them
// between processes.

#include <memory>
#include <thread>

#include "benchmark/benchmark.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/c10d/store/memory_store.h"

namespace tandem::c10d::rpc {
namespace {

// Times the round trip of a call that sends one tensor and returns an integer.
// The benchmark's argument is the tensor's size in bytes.
void CallWithTensor(benchmark::State& state) {
  const auto store = std::make_shared<MemoryStore>();
  const auto join = [&](int rank) {
    return Agent::Create({.rank = rank, .size = 2, .store = store}).value();
  };
  std::unique_ptr<Agent> server;
  // Each Create blocks until the other agent has connected.
  std::thread other([&] { server = join(1); });
  const std::unique_ptr<Agent> client = join(0);
  other.join();
  server->Register("count", [](const Tensor& tensor) { return tensor.numel(); })
      .IgnoreError();
  server->Start();

  const Tensor tensor = Tensor::Zeros({state.range(0)}, DType::kUInt8).value();
  for (auto iteration : state) {
    if (client->Call<int64_t>(1, "count", tensor).Wait().value_or(-1) !=
        tensor.numel()) {
      return state.SkipWithError("the call failed");
    }
  }
}
BENCHMARK(CallWithTensor)->Arg(0)->Arg(64 << 10)->Arg(16 << 20)->UseRealTime();

}  // namespace
}  // namespace tandem::c10d::rpc
