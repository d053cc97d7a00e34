// Tests what Tandem asks of the driver. The cases read the counters of the CUDA
// double, so they are skipped on a GPU.

#include "tandem/core/kernels/combine.h"
#include "tests/devices/cuda/cuda_test.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using allocator::CachingAllocator;

class DriverCostTest : public CudaTest {
 protected:
  void SetUp() override {
    if (IsRealGpu()) GTEST_SKIP() << "needs the double";
  }

  // Returns the most memory that has been in use since the previous call.
  static size_t TakePeakBytes() {
    return CallDouble<size_t>("TandemDoubleTakePeakBytes");
  }
};

// In these two cases, the sizes leave room for memory that earlier cases are
// still releasing.
TEST_F(DriverCostTest, RequestThatCannotFitTakesNoMemory) {
  const Storage held = NewAllocator().Allocate(128 * kMiB, stream_).value();
  const CachingAllocator allocator = NewAllocator();
  TakePeakBytes();
  EXPECT_THAT(allocator.Allocate(400 * kMiB, stream_),
              FailsWith(StatusCode::kResourceExhausted,
                        "cuda:0 has [0-9]+ bytes free, and 419430400 are"));
  EXPECT_LT(TakePeakBytes(), 512 * kMiB);
}

TEST_F(DriverCostTest, RequestFailsCleanlyIfTheFreeMemoryIsTakenMeanwhile) {
  const Storage held = NewAllocator().Allocate(128 * kMiB, stream_).value();
  const CachingAllocator allocator = NewAllocator();
  CallDouble<void>("TandemDoubleReportAllMemoryFree", true);
  EXPECT_THAT(allocator.Allocate(400 * kMiB, stream_),
              FailsWith(StatusCode::kResourceExhausted,
                        "cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY"));
  CallDouble<void>("TandemDoubleReportAllMemoryFree", false);
  EXPECT_EQ(allocator.stats().reserved_bytes, 0);
  EXPECT_OK(NewAllocator().Allocate(64 * kMiB, stream_));
}

TEST_F(DriverCostTest, OpeningAGpuLoadsTheKernel) {
  // This needs a new process, in which no kernel has been launched.
  const auto open_gpu = +[](const Rank& /*rank*/) -> absl::StatusOr<bool> {
    TANDEM_RETURN_IF_ERROR(cuda::OpenDevice(0).status());
    return CallDouble<bool>("TandemDoubleKernelIsLoaded");
  };
  EXPECT_THAT(RunRanks(1, open_gpu)[0], IsOkAndHolds(true));
}

// Expects a GPU to open and to fill a tensor, and returns the result of running
// the kernel on that tensor.
absl::Status FillAndCombine(const Rank& /*rank*/) {
  const Device device = OpenTestDevice();
  const Stream stream = device.default_stream();
  const Tensor zeros = Tensor::Zeros({8}, DType::kFloat32,
                                     CachingAllocator::Create(device).value())
                           .value();
  EXPECT_OK(stream.Synchronize());
  return kernels::Combine(zeros, {{2, zeros}}, 1, stream);
}

TEST_F(DriverCostTest, KernelThatCannotBeCompiledFailsOnlyItsUses) {
  RanksOptions options(1);
  options.environment = {{"CUDA_DISABLE_PTX_JIT", "1"}};
  EXPECT_THAT(RunRanks(options, FillAndCombine)[0],
              FailsWith(StatusCode::kInternal, "cuModuleLoadData .*223"));
}

TEST_F(DriverCostTest, CachedAllocationAndFreeOnOneStreamMakeNoCall) {
  const auto count_calls = [&](const Stream& stream) {
    const CachingAllocator allocator = NewAllocator();
    EXPECT_OK(allocator.Allocate(512, stream));  // Warms the cache.
    const auto before = CallDouble<size_t>("TandemDoubleCallsOfThisThread");
    EXPECT_OK(allocator.Allocate(512, stream));
    return CallDouble<size_t>("TandemDoubleCallsOfThisThread") - before;
  };
  EXPECT_EQ(count_calls(stream_), 0);
  EXPECT_EQ(count_calls(device_.default_stream()), 0);
  // Once others can reach the stream, the allocation asks whether it is
  // capturing. Each question comes after a check of the thread's context.
  CUstream_st* const native = cuda::NativeStream(stream_);
  EXPECT_EQ(count_calls(stream_), 2);
  // The free on a wrapped stream also records an event, and asks before and
  // after that.
  EXPECT_EQ(count_calls(cuda::WrapStream(device_, native).value()), 8);
}

TEST_F(DriverCostTest, MemoryFreedOnAnIdleStreamIsReturnedAtOnce) {
  const CachingAllocator allocator =
      NewAllocator({.limit_bytes = 64 * kMiB, .memory = MemoryKind::kSegments});
  ASSERT_OK(allocator.Allocate(64 * kMiB, stream_));
  // A small block must get a segment of its own, and not pin the large one.
  ASSERT_OK(allocator.Allocate(512, stream_));
  EXPECT_EQ(allocator.stats().reserved_bytes, 2 * kMiB);
  allocator.Trim();
  EXPECT_EQ(allocator.stats().reserved_bytes, 0);
}

TEST_F(DriverCostTest, StreamThatOnlyTandemHasIsSeenToJoinACapture) {
  CUstream origin = cuda::NativeStream(stream_);
  ASSERT_CU(cuStreamBeginCapture, origin, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_FALSE(other_.IsCapturing());
  stream_.Record().WaitOn(other_);
  EXPECT_TRUE(other_.IsCapturing());
  other_.Record().WaitOn(stream_);
  CUgraph graph = nullptr;
  ASSERT_CU(cuStreamEndCapture, origin, &graph);
  EXPECT_CU(cuGraphDestroy, graph);
  EXPECT_FALSE(other_.IsCapturing());
}

TEST_F(DriverCostTest, AllocatorReservesAtMostFourTimesTheGpuInAddresses) {
  const auto addresses_for = [&](size_t limit_bytes) {
    const allocator::Options options =
        allocator::internal::CompleteOptions(device_,
                                             {.limit_bytes = limit_bytes})
            .value();
    return static_cast<PagedBacking&>(*options.backing).layout().capacity;
  };
  // The double's GPU has 512 MiB.
  EXPECT_EQ(addresses_for(SIZE_MAX), 2048 * kMiB);
  EXPECT_EQ(addresses_for(256 * kMiB), 2048 * kMiB);
  EXPECT_EQ(addresses_for(100 * kMiB), 1600 * kMiB);
}

}  // namespace
}  // namespace tandem::test
