// What the tests of the conformance suite share. They touch a device's memory
// only through its streams, so that they run on any device.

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

// Long enough for work that is not held up to show that it is not.
inline constexpr absl::Duration kMoment = absl::Milliseconds(20);

// The test that links the suite defines these three.
Device OpenTestDevice();
bool IsRealGpu();

// How many shared bytes are mapped from `data` on, without a gap.
size_t MappedBytesAt(const void* data);

// Holds up a stream until it is ended or destroyed. A test that blocks on it by
// mistake fails instead of hanging.
class Stall {
 public:
  explicit Stall(const Stream& stream);
  ~Stall() { End(); }

  void End();

 private:
  Promise<> ended_;
  std::jthread watchdog_;
};

// The runs of equal bytes in `block`, one value for each, read on `stream`.
std::vector<int> ValuesIn(const Storage& block, const Stream& stream);

Future<> Fill(const Storage& block, uint8_t value, const Stream& stream);

// A one-dimensional tensor of all its bytes.
Tensor BytesOf(const Storage& block);

// Whether `condition` comes true in time. For what another process brings about
// by its death, which no latch can announce.
bool Eventually(absl::FunctionRef<bool()> condition);

class DeviceTest : public ::testing::Test {
 protected:
  allocator::CachingAllocator NewAllocator(
      allocator::Options options = {}) const {
    return allocator::CachingAllocator::Create(device_, std::move(options))
        .value();
  }

  const Device device_ = OpenTestDevice();
  const Stream stream_ = device_.NewStream().value();
  const Stream other_ = device_.NewStream().value();
};

// Runs once for each kind of memory that a device's allocator can have.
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
