// Tests the C ABI with memory on a GPU, on the CUDA and NCCL doubles.

#include <cstdint>
#include <cstdlib>
#include <string>

#include "tandem/core/cuda/cuda.h"
#include "tandem/tests/capi/c_handles.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

// Fills a byte on the GPU, sums it over the ranks and reads it back, all in the
// order of one stream.
absl::StatusOr<int> SumOnTheGpu(const Rank& rank, const std::string& backend) {
  // NCCL lets ranks share a GPU only if it takes them for separate hosts.
  setenv("NCCL_HOSTID", std::to_string(rank.index()).c_str(), 1);
  TANDEM_ASSIGN_OR_RETURN(const Device gpu, cuda::OpenDevice(0));
  TANDEM_ASSIGN_OR_RETURN(const Stream own, gpu.NewStream());
  TANDEM_ASSIGN_OR_RETURN(const auto group,
                          JoinInC({.backend = backend.c_str()}));
  const tandem_allocator_options options = {.struct_size = sizeof options,
                                            .on_gpu = 1};
  Owned<tandem_stream> stream;
  Owned<tandem_allocator> allocator;
  Owned<tandem_block> block;
  Owned<tandem_future> future;
  EXPECT_OK(StatusOf(
      tandem_stream_wrap_cuda(0, cuda::NativeStream(own), Out(stream))));
  EXPECT_OK(StatusOf(tandem_allocator_create(&options, Out(allocator))));
  EXPECT_OK(
      StatusOf(tandem_allocate(allocator.get(), 1, stream.get(), Out(block))));

  const tandem_tensor byte = {tandem_block_data(block.get()), TANDEM_UINT8};
  const tandem_collective sum = {.struct_size = sizeof sum,
                                 .kind = TANDEM_ALL_REDUCE,
                                 .outputs = &byte,
                                 .num_outputs = 1,
                                 .stream = stream.get()};
  own.Fill(byte.data, rank.index() + 1, 1);
  EXPECT_OK(StatusOf(tandem_issue(group.get(), &sum, Out(future))));
  EXPECT_OK(StatusOf(tandem_future_wait_on(future.get(), stream.get())));
  uint8_t result = 0;
  TANDEM_RETURN_IF_ERROR(own.Copy(&result, byte.data, 1).Wait());
  TANDEM_RETURN_IF_ERROR(StatusOf(tandem_future_wait(future.get())));
  // The wrapped stream must outlive all that has used it, some of which the
  // library releases on its own threads.
  [[maybe_unused]] static const Stream* const volatile kept = new Stream(own);
  return result;
}

TEST(CGpuTest, ReducesDeviceMemoryInStreamOrder) {
  for (const char* backend : {"nccl", "shm"}) {
    EXPECT_THAT(RunRanks(2, SumOnTheGpu, backend),
                ::testing::Each(IsOkAndHolds(3)));
  }
}

}  // namespace
}  // namespace tandem::test
