// The fixtures and helpers of the device conformance suite: the tests that
// every Device and its allocators must pass. They touch a device's memory only
// through its streams, so the same cases run on host streams and on CUDA.
//
// Most cases stall a stream, queue work behind the stall, and then check what
// does or does not wait for that work.

#ifndef TANDEM_TESTS_DEVICES_CONFORMANCE_SUITE_H_
#define TANDEM_TESTS_DEVICES_CONFORMANCE_SUITE_H_

#include <cstddef>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {

inline constexpr size_t kMiB = 1 << 20;

// How long a case waits to show that work is blocked. Work that was wrongly
// free to run would finish within this time.
inline constexpr absl::Duration kMoment = absl::Milliseconds(20);

// The test that links the suite defines OpenTestDevice, IsRealGpu,
// MappedBytesAt and CountDriverAllocations.

// Returns the device under test. Ranks call it too, in their own processes.
Device OpenTestDevice();

// Returns whether the device is a real GPU, and not host streams or the test
// double of CUDA.
bool IsRealGpu();

// Returns how many bytes of shared memory are mapped from `data` on, without a
// gap, or 0 if none are.
size_t MappedBytesAt(const void* data);

// Returns how many ranges of memory allocators hold from the CUDA double, or 0
// on any other device.
size_t CountDriverAllocations();

// Blocks all later work on a stream until End is called or the Stall is
// destroyed. If the test waits for that stream by mistake, a watchdog thread
// fails it and releases the stream after 20 seconds, so that it does not hang.
//
// A GPU's driver may wait for the whole device when it maps, pins or frees
// memory, or loads a kernel. So a case must do none of those during a stall:
// see WarmUp.
class Stall {
 public:
  explicit Stall(const Stream& stream);
  ~Stall() { End(); }

  // Releases the stream. It may be called more than once.
  void End();

 private:
  Promise<> ended_;
  std::jthread watchdog_;
};

// Makes `allocator` cache enough memory for blocks of `sizes` at once, so that
// allocating them during a stall makes no call to the backing.
void WarmUp(const Allocator& allocator, const std::vector<size_t>& sizes,
            const Stream& stream);

// Returns whether this is a GPU whose streams all share one hardware
// queue, so that a stalled stream holds up every other. A case that needs the
// opposite skips, with kNeedsSeveralQueues as its reason.
bool HasOneHardwareQueue();
inline constexpr char kNeedsSeveralQueues[] =
    "with CUDA_DEVICE_MAX_CONNECTIONS=1, a stalled stream holds up all others";

// Reads `block` on `stream`, and returns one value for each run of equal bytes.
// A block that is filled with 7 gives {7}.
std::vector<int> ValuesIn(const Storage& block, const Stream& stream);

// Queues a write of `value` to every byte of `block`. It does not record
// `stream` on the block: the cases do that themselves.
Future<> Fill(const Storage& block, uint8_t value, const Stream& stream);

// Returns a one-dimensional uint8 tensor that views all of `block`.
Tensor BytesOf(const Storage& block);

// Polls `condition`, and returns whether it came true within kPatience. It is
// for effects that no latch can announce, such as those of a process's death.
bool Eventually(absl::FunctionRef<bool()> condition);

// Provides the device under test, and two new streams on it.
class DeviceTest : public ::testing::Test {
 protected:
  ~DeviceTest() override { AwaitDroppedAllocators(); }

  // Waits until all the case's allocators have freed their memory. A dropped
  // one does that on another thread, which would block the driver during a
  // later stall.
  void AwaitDroppedAllocators() const {
    EXPECT_TRUE(
        Eventually([&] { return CountDriverAllocations() <= allocations_; }));
  }

  allocator::CachingAllocator NewAllocator(
      allocator::Options options = {}) const {
    return allocator::CachingAllocator::Create(device_, std::move(options))
        .value();
  }

  const Device device_ = OpenTestDevice();
  const Stream stream_ = device_.NewStream().value();
  const Stream other_ = device_.NewStream().value();

 private:
  const size_t allocations_ = CountDriverAllocations();
};

// A DeviceTest that runs twice: with allocators that map pages into one address
// range (kDefault), and with allocators that use segments (kSegments).
class MemoryKindTest : public DeviceTest,
                       public ::testing::WithParamInterface<MemoryKind> {
 protected:
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  allocator::CachingAllocator NewAllocator(
      allocator::Options options = {}) const {
    options.memory = GetParam();
    return DeviceTest::NewAllocator(std::move(options));
  }
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_DEVICES_CONFORMANCE_SUITE_H_
