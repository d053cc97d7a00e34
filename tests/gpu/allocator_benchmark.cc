// Tandem's allocator beside cudaMalloc and cudaMallocAsync, on GPU 0. The times
// are the host's.

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "benchmark/benchmark.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/cuda/cuda.h"

namespace tandem {
namespace {

Device Gpu() { return cuda::OpenDevice(0).value(); }

void Require(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "the CUDA runtime failed with error %d\n", result);
  std::exit(1);
}

// Each contestant gives blocks that free themselves in their stream's order.
struct Tandem {
  using Block = Storage;

  Block Allocate(size_t bytes, const Stream& stream) const {
    return allocator.Allocate(bytes, stream).value();
  }

  allocator::CachingAllocator allocator =
      allocator::CachingAllocator::Create(Gpu()).value();
};

struct CudaMalloc {
  struct Free {
    void operator()(void* data) const { Require(cudaFree(data)); }
  };
  using Block = std::unique_ptr<void, Free>;

  static Block Allocate(size_t bytes, const Stream& /*stream*/) {
    void* data = nullptr;
    Require(cudaMalloc(&data, bytes));
    return Block(data);
  }
};

struct CudaMallocAsync {
  struct Free {
    void operator()(void* data) const { Require(cudaFreeAsync(data, stream)); }
    cudaStream_t stream;
  };
  using Block = std::unique_ptr<void, Free>;

  // At its best setting, it keeps its memory.
  CudaMallocAsync() {
    cudaMemPool_t pool = nullptr;
    uint64_t threshold = UINT64_MAX;
    Require(cudaDeviceGetDefaultMemPool(&pool, 0));
    Require(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold,
                                    &threshold));
  }

  static Block Allocate(size_t bytes, const Stream& stream) {
    void* data = nullptr;
    Require(cudaMallocAsync(&data, bytes, cuda::NativeStream(stream)));
    return {data, {cuda::NativeStream(stream)}};
  }
};

// One allocation of range(0) bytes, and its release.
template <typename Contestant>
void AllocateAndFree(benchmark::State& state) {
  const Stream stream = Gpu().NewStream().value();
  const Contestant contestant;
  contestant.Allocate(state.range(0), stream);
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(contestant.Allocate(state.range(0), stream));
  }
}

// Replaces one of 32 blocks of up to 8 MiB, on one of range(0) streams.
template <typename Contestant>
void Churn(benchmark::State& state) {
  std::vector<Stream> streams(state.range(0));
  for (Stream& stream : streams) stream = Gpu().NewStream().value();
  const Contestant contestant;
  std::array<typename Contestant::Block, 32> blocks;
  std::minstd_rand random(1);
  const auto replace_one = [&] {
    const size_t bytes = 1 + random() % (size_t{1} << (9 + random() % 15));
    const Stream& stream = streams[random() % streams.size()];
    blocks[random() % blocks.size()] = contestant.Allocate(bytes, stream);
  };
  for (int i = 0; i < 1000; ++i) replace_one();
  for ([[maybe_unused]] auto iteration : state) replace_one();
}

#define TANDEM_COMPARE(Contestant)       \
  BENCHMARK(AllocateAndFree<Contestant>) \
      ->Arg(512)                         \
      ->Arg(1 << 20)                     \
      ->Arg(64 << 20);                   \
  BENCHMARK(Churn<Contestant>)->Arg(1)->Arg(4)
TANDEM_COMPARE(Tandem);
TANDEM_COMPARE(CudaMalloc);
TANDEM_COMPARE(CudaMallocAsync);

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  if (const absl::Status status = tandem::cuda::OpenDevice(0).status();
      !status.ok()) {
    std::fprintf(stderr, "%s\n", std::string(status.message()).c_str());
    return 1;
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
