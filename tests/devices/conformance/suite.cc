#include "tandem/tests/devices/conformance/suite.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "absl/time/clock.h"

namespace tandem::test {

Stall::Stall(const Stream& stream) {
  Promise<> release;
  release.future().WaitOn(stream);
  watchdog_ = std::jthread(
      [ended = ended_.future(), release = std::move(release)]() mutable {
        EXPECT_TRUE(ended.WaitFor(absl::Seconds(20)))
            << "the test waited for a stream that it had stalled";
        release.Set();
      });
}

void Stall::End() {
  ended_.Set();
  if (watchdog_.joinable()) watchdog_.join();
}

void WarmUp(const Allocator& allocator, const std::vector<size_t>& sizes,
            const Stream& stream) {
  std::vector<Storage> blocks;
  blocks.reserve(sizes.size());
  for (const size_t bytes : sizes) {
    blocks.push_back(allocator.Allocate(bytes, stream).value());
  }
  blocks.clear();
  EXPECT_OK(stream.Synchronize());
}

bool HasOneHardwareQueue() {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  return queues != nullptr && std::string_view(queues) == "1" &&
         OpenTestDevice().kind() == DeviceKind::kCuda;
}

std::vector<int> ValuesIn(const Storage& block, const Stream& stream) {
  std::vector<uint8_t> bytes(block.size());
  EXPECT_OK(stream.Copy(bytes.data(), block.data(), block.size()).Wait());
  // A block of one value equals itself shifted by a byte. Checking for that is
  // far faster than std::unique.
  if (bytes.size() > 1 &&
      std::equal(bytes.data() + 1, bytes.data() + bytes.size(), bytes.data())) {
    return {bytes[0]};
  }
  return {bytes.begin(), std::unique(bytes.begin(), bytes.end())};
}

Future<> Fill(const Storage& block, uint8_t value, const Stream& stream) {
  return stream.Fill(block.data(), value, block.size());
}

Tensor BytesOf(const Storage& block) {
  return Tensor::View(block, {static_cast<int64_t>(block.size())},
                      DType::kUInt8)
      .value();
}

bool Eventually(absl::FunctionRef<bool()> condition) {
  const Deadline deadline = Deadline::After(kPatience);
  while (!condition()) {
    if (deadline.Expired()) return false;
    absl::SleepFor(absl::Microseconds(200));
  }
  return true;
}

INSTANTIATE_TEST_SUITE_P(, MemoryKindTest,
                         ::testing::Values(MemoryKind::kDefault,
                                           MemoryKind::kSegments),
                         [](const auto& test) {
                           return test.param == MemoryKind::kDefault
                                      ? "Pages"
                                      : "Segments";
                         });

}  // namespace tandem::test
