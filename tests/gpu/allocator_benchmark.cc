// Benchmarks Tandem's caching allocator beside cudaMalloc and cudaMallocAsync,
// on GPU 0. It measures the time that the calls take on the host.
//
// Each allocator is wrapped as a "contestant": a struct whose Allocate returns
// a Block, a handle that frees the memory in its stream's order when destroyed.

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

// Exits with a message if a call of the CUDA runtime failed.
void CheckCuda(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "the CUDA runtime failed with error %d\n", result);
  std::exit(1);
}

// Tandem's caching allocator, with its default options.
struct Tandem {
  using Block = Storage;

  Block Allocate(size_t bytes, const Stream& stream) const {
    return allocator.Allocate(bytes, stream).value();
  }

  allocator::CachingAllocator allocator =
      allocator::CachingAllocator::Create(Gpu()).value();
};

// The plain cudaMalloc and cudaFree, which take no stream.
struct CudaMalloc {
  struct Free {
    void operator()(void* data) const { CheckCuda(cudaFree(data)); }
  };
  using Block = std::unique_ptr<void, Free>;

  static Block Allocate(size_t bytes, const Stream& /*stream*/) {
    void* data = nullptr;
    CheckCuda(cudaMalloc(&data, bytes));
    return Block(data);
  }
};

// CUDA's own stream-ordered pool.
struct CudaMallocAsync {
  struct Free {
    void operator()(void* data) const {
      CheckCuda(cudaFreeAsync(data, stream));
    }
    cudaStream_t stream;
  };
  using Block = std::unique_ptr<void, Free>;

  // Gives CUDA's pool its fastest setting, in which it never releases memory.
  CudaMallocAsync() {
    cudaMemPool_t pool = nullptr;
    uint64_t threshold = UINT64_MAX;
    CheckCuda(cudaDeviceGetDefaultMemPool(&pool, 0));
    CheckCuda(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold,
                                      &threshold));
  }

  static Block Allocate(size_t bytes, const Stream& stream) {
    void* data = nullptr;
    CheckCuda(cudaMallocAsync(&data, bytes, cuda::NativeStream(stream)));
    return {data, {cuda::NativeStream(stream)}};
  }
};

// Times one allocation of state.range(0) bytes and its release, after a first
// one has warmed any cache.
template <typename Contestant>
void AllocateAndFree(benchmark::State& state) {
  const Stream stream = Gpu().NewStream().value();
  const Contestant contestant;
  contestant.Allocate(state.range(0), stream);
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(contestant.Allocate(state.range(0), stream));
  }
}

// Times the replacement of one of 32 live blocks by a new one, with a random
// size of up to 8 MiB, on a random one of state.range(0) streams.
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

// Registers both benchmarks for one contestant.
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
