// Tests what only CUDA devices have: loading the driver, faults, wrapped
// streams and the limits on host functions. It also defines the functions
// through which the device conformance suite runs on CUDA.

#include "tests/devices/cuda/cuda_test.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <optional>
#include <tuple>
#include <vector>

namespace tandem::test {

Device OpenTestDevice() { return cuda::OpenDevice(0).value(); }

bool IsRealGpu() { return !IsOnTheDouble(); }

size_t CountDriverAllocations() {
  return IsRealGpu() ? 0 : CallDouble<size_t>("TandemDoubleCountRanges");
}

// Counts the pages from `data` on, up to the first that the driver does not
// know.
size_t MappedBytesAt(const void* data) {
  constexpr ptrdiff_t kPage = 2 * kMiB;
  const CurrentGpu current;
  size_t bytes = 0;
  CUmemGenericAllocationHandle handle = 0;
  while (CU(cuMemRetainAllocationHandle, &handle,
            const_cast<char*>(static_cast<const char*>(data)) + bytes) ==
         CUDA_SUCCESS) {
    CU(cuMemRelease, handle);
    bytes += kPage;
  }
  return bytes;
}

namespace {

using absl::StatusCode;
using allocator::CachingAllocator;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

// Prints the device's name, so that the log shows whether the tests ran on a
// GPU or on the double.
TEST(DriverTest, NamesTheDevice) {
  ASSERT_OK(cuda::OpenDevice(0));
  std::array<char, 256> name = {};
  ASSERT_CU(cuDeviceGetName, name.data(), name.size(), 0);
  std::printf("cuda:0 is %s\n", name.data());
}

// Runs in a process where CUDA cannot be used, and returns the error of opening
// a GPU. First loads `library` as the driver, unless it is empty. Also checks
// that pinned memory for host streams works without CUDA.
absl::Status AskForCuda(const Rank& /*rank*/, const std::string& library) {
  if (!library.empty()) dlopen(library.c_str(), RTLD_NOW);
  absl::Status cuda_status = cuda::OpenDevice(0).status();
  EXPECT_EQ(cuda::DeviceCount().status(), cuda_status);
  const Device host = Device::HostStreams();
  TANDEM_ASSIGN_OR_RETURN(
      const auto pinned,
      CachingAllocator::Create(host, {.memory = MemoryKind::kPinned}));
  TANDEM_RETURN_IF_ERROR(Tensor::Zeros({8}, DType::kInt8, pinned).status());
  return cuda_status;
}

TEST(DriverTest, NoDriverIsOneClearError) {
  RanksOptions options(1);
  options.environment = {{"LD_LIBRARY_PATH", ""}, {"CUDA_VISIBLE_DEVICES", ""}};
  if (IsRealGpu()) options.environment.erase("LD_LIBRARY_PATH");
  EXPECT_THAT(RunRanks(options, AskForCuda, "")[0],
              FailsWith(StatusCode::kUnavailable,
                        "^CUDA cannot be used: (no NVIDIA driver is "
                        "installed|the driver sees no GPU)"));
}

// The toolkit's stub library has all the real driver's symbols, so this test
// also shows that every symbol that Tandem loads exists.
TEST(DriverTest, ToolkitsStubIsNamed) {
  const char* stub = std::getenv("TANDEM_DRIVER_STUB");
  if (stub == nullptr) GTEST_SKIP() << "needs the toolkit";
  EXPECT_THAT(RunRanks(1, AskForCuda, stub)[0],
              FailsWith(StatusCode::kUnavailable, "is the toolkit's stub"));
}

TEST(DriverTest, OrdinalIsChecked) {
  const int count = cuda::DeviceCount().value();
  EXPECT_THAT(cuda::OpenDevice(count),
              FailsWith(StatusCode::kInvalidArgument, "there is no cuda:"));
  EXPECT_THAT(cuda::OpenDevice(-1),
              FailsWith(StatusCode::kInvalidArgument, "there is no cuda:-1"));
  EXPECT_EQ(cuda::OpenDevice(0).value(), cuda::OpenDevice(0).value());
}

// Uses GPU 1 alone. Returns whether GPU 0 then has a context, and whether this
// thread has a current one.
absl::StatusOr<std::tuple<bool, bool>> UseSecondGpu(const Rank& /*rank*/) {
  TANDEM_ASSIGN_OR_RETURN(const Device device, cuda::OpenDevice(1));
  TANDEM_ASSIGN_OR_RETURN(const auto allocator,
                          CachingAllocator::Create(device));
  TANDEM_ASSIGN_OR_RETURN(const Tensor zeros,
                          Tensor::Zeros({1 << 20}, DType::kInt32, allocator));
  EXPECT_THAT(ValuesIn(zeros.storage(), device.default_stream()),
              ElementsAre(0));
  unsigned flags = 0;
  int active = 0;
  CUcontext current = nullptr;
  EXPECT_CU(cuDevicePrimaryCtxGetState, 0, &flags, &active);
  EXPECT_CU(cuCtxGetCurrent, &current);
  return std::tuple(active != 0, current != nullptr);
}

// On the double, GPU 1 has no virtual memory management, so this also tests the
// fallback to cuMemAlloc.
TEST(DriverTest, UsingOneGpuTouchesNoOtherAndLeavesTheThreadAlone) {
  if (cuda::DeviceCount().value() < 2) GTEST_SKIP() << "needs two GPUs";
  EXPECT_THAT(RunRanks(1, UseSecondGpu)[0],
              IsOkAndHolds(FieldsAre(false, false)));
}

// Launches a kernel that traps. Returns the results of work that was queued
// behind it, and of calls made after the fault.
absl::StatusOr<std::vector<absl::Status>> RunIntoAFault(const Rank& /*rank*/) {
  constexpr char kTrap[] =
      ".version 7.0\n.target sm_75\n.address_size 64\n"
      ".visible .entry fault() { trap; }\n";
  const Device device = OpenTestDevice();
  const CurrentGpu current;
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  EXPECT_CU(cuModuleLoadData, &module, kTrap);
  EXPECT_CU(cuModuleGetFunction, &kernel, module, "fault");
  EXPECT_CU(cuFuncLoad, kernel);
  TANDEM_ASSIGN_OR_RETURN(const Stream stream, device.NewStream());
  TANDEM_ASSIGN_OR_RETURN(const auto allocator,
                          CachingAllocator::Create(device));
  TANDEM_ASSIGN_OR_RETURN(const Storage block, allocator.Allocate(64, stream));

  // Hold the stream up, so that all this work is queued before the fault.
  Stall stall(stream);
  LaunchKernel(kernel, stream);
  const Future<> function = stream.Enqueue([] { ADD_FAILURE(); });
  const Future<> callback = stream.Record().Then([] {});
  const Future<> filled = Fill(block, 1, stream);
  stall.End();
  return std::vector{function.Wait(),
                     callback.Wait(),
                     filled.Wait(),
                     stream.Synchronize(),
                     stream.Synchronize(),
                     stream.Enqueue([] {}).Wait(),
                     device.default_stream().Record().Wait(),
                     allocator.Allocate(8 * kMiB).status()};
}

TEST(DriverTest, FaultFailsAllPendingAndLaterWork) {
  EXPECT_THAT(RunRanks(1, RunIntoAFault)[0],
              IsOkAndHolds(Each(FailsWith(
                  StatusCode::kInternal,
                  "cuda:0: .*CUDA_ERROR_.*until the process restarts"))));
}

TEST(DriverTest, ProcessExitsWithWorkStillBeingPolled) {
  // The stream waits for a promise that is never set, so the poller is still
  // polling the event behind it when the process exits.
  const auto exit_with_pending_work = +[](const Rank& /*rank*/) {
    static auto& never = *new Promise<>;
    const Stream stream = OpenTestDevice().NewStream().value();
    never.future().WaitOn(stream);
    static auto& callback = *new Future<>(stream.Record().Then([] {}));
    return callback.WaitFor(kMoment) ? absl::InternalError("it ended")
                                     : absl::OkStatus();
  };
  EXPECT_OK(RunRanks(1, exit_with_pending_work)[0]);
}

TEST_F(CudaTest, UsersOwnStreamIsUsedUntilItIsReleased) {
  CUstream own = nullptr;
  ASSERT_CU(cuStreamCreate, &own, CU_STREAM_NON_BLOCKING);
  Promise<> released;
  std::optional<Stream> stream =
      cuda::WrapStream(device_, own, [&] { released.Set(); }).value();
  EXPECT_EQ(cuda::NativeStream(*stream), own);
  const CachingAllocator allocator = NewAllocator();
  std::optional<Storage> block = allocator.Allocate(2 * kMiB, *stream).value();
  Stall stall(*stream);
  // Drop the handle and free the block while a memset is still queued. The
  // block's next user must wait for that memset.
  stream.reset();
  ASSERT_CU(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(block->data()), 1,
            block->size(), own);
  block.reset();
  const Storage next = allocator.Allocate(2 * kMiB, stream_).value();
  EXPECT_FALSE(Fill(next, 2, stream_).WaitFor(kMoment));
  stall.End();
  EXPECT_THAT(ValuesIn(next, stream_), ElementsAre(2));
  EXPECT_OK(released.future().Wait());
  EXPECT_CU(cuStreamDestroy, own);
}

TEST_F(CudaTest, CachedBlockDoesNotHoldOnToAUsersStream) {
  const CachingAllocator allocator = NewAllocator();
  Promise<> released;
  ASSERT_OK(allocator.Allocate(
      64, cuda::WrapStream(device_, cuda::NativeStream(stream_), [&] {
            released.Set();
          }).value()));
  EXPECT_TRUE(released.future().WaitFor(absl::Seconds(10)));
  allocator.Trim();
  EXPECT_OK(released.future().Wait());
}

TEST_F(CudaTest, HostFunctionCannotAllocateAndLosesNoMemoryByTrimming) {
  for (const MemoryKind kind : {MemoryKind::kDefault, MemoryKind::kPinned}) {
    const CachingAllocator allocator = NewAllocator({.memory = kind});
    ASSERT_OK(allocator.Allocate(2 * kMiB));
    ASSERT_OK(device_.default_stream().Synchronize());
    const auto misuse = [&] {
      const absl::Status status = allocator.Allocate(64).status();
      allocator.Trim();
      return status;
    };
    EXPECT_THAT(stream_.Enqueue(misuse).Wait(),
                FailsWith(StatusCode::kFailedPrecondition, "host function"));
    EXPECT_TRUE(
        Eventually([&] { return allocator.stats().reserved_bytes == 0; }));
    EXPECT_OK(allocator.Allocate(2 * kMiB));
  }
}

TEST_F(CudaTest, StreamThatNamesNoOneStreamIsRefused) {
  EXPECT_THAT(cuda::WrapStream(device_, nullptr),
              FailsWith(StatusCode::kInvalidArgument, "null names different"));
  EXPECT_THAT(cuda::WrapStream(device_, CU_STREAM_PER_THREAD),
              FailsWith(StatusCode::kInvalidArgument, "cudaStreamPerThread"));
  EXPECT_THAT(cuda::WrapStream(Device::Cpu(), CU_STREAM_LEGACY),
              FailsWith(StatusCode::kInvalidArgument, "cpu is not a GPU"));
  EXPECT_OK(cuda::WrapStream(device_, CU_STREAM_LEGACY));
  EXPECT_EQ(cuda::NativeStream(Stream()), nullptr);
  if (cuda::DeviceCount().value() < 2) return;
  EXPECT_THAT(cuda::WrapStream(cuda::OpenDevice(1).value(),
                               cuda::NativeStream(stream_)),
              FailsWith(StatusCode::kInvalidArgument, "context of cuda:1"));
}

TEST_F(CudaTest, HostFunctionThatWouldCallCudaGetsAnError) {
  const Storage block = NewAllocator().Allocate(64, stream_).value();
  EXPECT_THAT(
      stream_.Enqueue([&] { return Fill(block, 1, other_).Wait(); }).Wait(),
      FailsWith(StatusCode::kFailedPrecondition, "may not call cuMemset"));
  // A deleter that the function captured may call CUDA, since the function is
  // destroyed on another thread.
  Promise<> destroyed;
  stream_.Enqueue([wrapped = Storage::Wrap(nullptr, 0, [&] {
                     destroyed.Set(Fill(block, 1, other_).Wait());
                   })] {});
  EXPECT_OK(destroyed.future().Wait());
}

TEST_F(CudaTest, StreamsOfTheHostAndOfAGpuWaitForEachOther) {
  const Stream host = Device::HostStreams().default_stream();
  Stall stall(host);
  host.Record().WaitOn(stream_);
  stream_.Record().WaitOn(host);
  const Event end = host.Record();
  EXPECT_FALSE(stream_.Record().WaitFor(kMoment));
  stall.End();
  EXPECT_OK(end.Wait());
}

TEST_F(CudaTest, BlockOnTheWrongSideIsRefused) {
  const CachingAllocator allocator =
      NewAllocator({.memory = MemoryKind::kShareable});
  const Storage block = allocator.Allocate(64).value();
  EXPECT_THAT(allocator::Import(allocator.Export(block).Wait()->handle()),
              FailsWith(StatusCode::kInvalidArgument, "block is on a GPU"));
  const Tensor host = Tensor::Empty({64}, DType::kUInt8).value();
  EXPECT_THAT(host.CopyFrom(BytesOf(block), Stream()).Wait(),
              FailsWith(StatusCode::kInvalidArgument, "a tensor is on cuda:0"));
  EXPECT_THAT(host.CopyFrom(BytesOf(block)),
              FailsWith(StatusCode::kInvalidArgument, "needs a stream"));
}

TEST_F(CudaTest, TwoLibrariesShareAGpuThatIsReallyFull) {
  for (const MemoryKind kind : {MemoryKind::kDefault, MemoryKind::kSegments}) {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    ASSERT_CU(cuMemGetInfo, &free_bytes, &total_bytes);
    // Two blocks of this size do not fit, and `theirs` keeps one in its cache.
    // Only an allocator whose on_pressure trims `theirs` can get another.
    const size_t request_bytes = free_bytes / 5 * 3;
    const CachingAllocator theirs = NewAllocator({.memory = kind});
    ASSERT_OK(theirs.Allocate(request_bytes, stream_));
    ASSERT_OK(stream_.Synchronize());

    const CachingAllocator without_callback = NewAllocator({.memory = kind});
    EXPECT_THAT(without_callback.Allocate(request_bytes, stream_),
                FailsWith(StatusCode::kResourceExhausted,
                          "the backing said: .*CUDA_ERROR_OUT_OF_MEMORY"));
    EXPECT_EQ(without_callback.stats().reserved_bytes, 0);
    const CachingAllocator ours = NewAllocator(
        {.memory = kind, .on_pressure = [&](size_t) { theirs.Trim(); }});
    EXPECT_OK(ours.Allocate(request_bytes, stream_));
    ASSERT_OK(stream_.Synchronize());
    ours.Trim();
  }
}

// Tests that need the CUDA double, and are skipped on a GPU.
class DoubleTest : public CudaTest {
 protected:
  void SetUp() override {
    if (IsRealGpu()) GTEST_SKIP() << "needs the double";
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }
};

TEST_F(DoubleTest, EventsArePooled) {
  const auto created =
      reinterpret_cast<size_t (*)()>(FindInDriver("TandemDoubleEventsCreated"));
  const CachingAllocator allocator = NewAllocator();
  const size_t before = created();
  for (int i = 0; i < 1000; ++i) {
    Fill(allocator.Allocate(512, stream_).value(), 1, stream_);
  }
  EXPECT_LE(created() - before, 2);
}

TEST_F(DoubleTest, CallsThatWaitForTheDeviceBlockAllOthers) {
  const CachingAllocator mapped = NewAllocator();
  const CachingAllocator pinned = NewAllocator({.memory = MemoryKind::kPinned});
  const DriverMemory memory;
  CUfunc_st* const kernel = NewEmptyKernel();
  const std::vector<std::function<void()>> calls = {
      [&] { memory.Free(); },
      [&] { LaunchKernel(kernel, other_); },
      [&] { EXPECT_OK(mapped.Allocate(64, other_)); },
      [&] { mapped.Trim(); },
      [&] { EXPECT_OK(pinned.Allocate(64)); },
      [&] { pinned.Trim(); }};
  ThreadPool threads(2);
  for (const std::function<void()>& call : calls) {
    ASSERT_OK(other_.Synchronize());
    Stall stall(stream_);
    const Future<> called = Future<>().Then(threads, [&] {
      const CurrentGpu current;
      call();
    });
    EXPECT_TRUE(Eventually(
        [] { return CallDouble<bool>("TandemDoubleDriverIsLocked"); }));
    const Future<> recorded =
        Future<>().Then(threads, [&] { other_.Record(); });
    EXPECT_FALSE(recorded.WaitFor(kMoment));
    stall.End();
    EXPECT_OK(JoinAll({called, recorded}).Wait());
  }
}

TEST_F(DoubleTest, StreamsOfOneHardwareQueueHoldEachOtherUp) {
  if (!HasOneHardwareQueue()) GTEST_SKIP() << "needs one hardware queue";
  const Stall stall(stream_);
  EXPECT_FALSE(other_.Record().WaitFor(kMoment));
}

TEST_F(DoubleTest, GpuWithNoVirtualMemoryCannotShare) {
  EXPECT_THAT(CachingAllocator::Create(cuda::OpenDevice(1).value(),
                                       {.memory = MemoryKind::kShareable}),
              FailsWith(StatusCode::kUnimplemented, "cuda:1 cannot share"));
}

TEST_F(DoubleTest, ForkedChildIsRefused) {
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
  GTEST_SKIP() << "a sanitizer's own locks do not survive a fork";
#endif
  const CachingAllocator allocator = NewAllocator();
  Storage block = allocator.Allocate(512, stream_).value();
  const auto is_refused = FailsWith(StatusCode::kFailedPrecondition, "fork");
  const pid_t child = fork();
  if (child == 0) {
    const std::vector<absl::Status> results = {
        cuda::OpenDevice(0).status(), allocator.Allocate(512).status(),
        stream_.Fill(block.data(), 0, 512).Wait(), stream_.Synchronize()};
    block = {};
    _exit(testing::Value(results, testing::Each(is_refused)) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_OK(stream_.Fill(block.data(), 0, 512).Wait());
}

TEST_F(DoubleTest, BreakingARuleEndsTheTest) {
  CUstream stream = cuda::NativeStream(stream_);
  const auto call_from_host_function = [&] {
    CU(cuLaunchHostFunc, stream, [](void*) { CU(cuInit, 0); }, nullptr);
    CU(cuStreamSynchronize, stream);
  };
  EXPECT_DEATH(call_from_host_function(), "may make no CUDA call");
  const auto free_in_use = [&] {
    CUdeviceptr memory = 0;
    CU(cuMemAlloc, &memory, 64);
    const Stall stall(stream_);
    CU(cuMemsetD8Async, memory, 0, 64, stream);
    CU(cuMemFree, memory);
  };
  EXPECT_DEATH(free_in_use(), "queued work still uses it");
  const auto use_destroyed = [&] {
    CU(cuStreamDestroy, stream);
    CU(cuStreamSynchronize, stream);
  };
  EXPECT_DEATH(use_destroyed(), "a destroyed stream");
}

}  // namespace
}  // namespace tandem::test
