// Tests the allocator that the PyTorch package offers as a pluggable allocator,
// through the calls that PyTorch makes: with addresses and cudaStream_t.

#include "tandem/integrations/pytorch/native/cuda/block_table.h"
#include "tandem/tests/capi/c_handles.h"
#include "tests/devices/cuda/cuda_test.h"

namespace tandem::test {
namespace {

class PluggableAllocatorTest : public CudaTest {
 protected:
  ~PluggableAllocatorTest() override {
    EXPECT_OK(stream_.Synchronize());
    EXPECT_OK(other_.Synchronize());
  }

  // Returns a new block for work on `cuda_stream`.
  void* Allocate(size_t bytes, void* cuda_stream) {
    void* address = nullptr;
    EXPECT_OK(
        StatusOf(table_.Allocate(bytes, 0, cuda_stream, &address).release()));
    return address;
  }

  tandem_memory_stats Stats() {
    tandem_memory_stats stats = {};
    EXPECT_OK(StatusOf(table_.ReadStats(0, stats).release()));
    return stats;
  }

  pytorch::BlockTable table_;
};

TEST_F(PluggableAllocatorTest, CachesCountsAndTrims) {
  // PyTorch's default stream is the null one.
  void* const first = Allocate(1000, nullptr);
  void* const second = Allocate(1000, nullptr);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(second) % 512, 0);
  EXPECT_EQ(Stats().live_bytes, 2000);
  const size_t backing_calls = Stats().backing_calls;
  table_.Free(first);
  EXPECT_EQ(Allocate(1000, nullptr), first);
  EXPECT_EQ(Stats().backing_calls, backing_calls);
  table_.Free(first);
  table_.Free(second);
  EXPECT_EQ(Stats().live_bytes, 0);
  EXPECT_TRUE(Eventually(
      [&] { return !table_.Trim() && Stats().reserved_bytes == 0; }));
}

TEST_F(PluggableAllocatorTest, IgnoresEmptyAndForeignMemory) {
  int foreign = 0;
  EXPECT_EQ(Allocate(0, nullptr), nullptr);
  table_.Free(nullptr);
  EXPECT_EQ(table_.RecordStream(&foreign, cuda::NativeStream(other_)), nullptr);
  EXPECT_EQ(Stats().peak_live_bytes, 0);
}

TEST_F(PluggableAllocatorTest,
       ARecordedStreamFinishesBeforeTheNextOwnerStarts) {
  void* const own = cuda::NativeStream(stream_);
  void* const block = Allocate(2 * kMiB, own);
  EXPECT_EQ(table_.RecordStream(block, cuda::NativeStream(other_)), nullptr);
  Stall stall(other_);
  other_.Fill(block, 1, 2 * kMiB);
  table_.Free(block);
  ASSERT_EQ(Allocate(2 * kMiB, own), block);
  EXPECT_FALSE(stream_.Fill(block, 2, 2 * kMiB).WaitFor(kMoment));
  stall.End();
  ASSERT_OK(other_.Synchronize());
  EXPECT_THAT(ValuesIn(Storage::Borrow(block, 2 * kMiB), stream_),
              ::testing::ElementsAre(2));
  table_.Free(block);
}

TEST_F(PluggableAllocatorTest, ReportsALackOfMemoryOrOfTheGpu) {
  void* address = nullptr;
  EXPECT_THAT(
      StatusOf(
          table_.Allocate(size_t{1} << 45, 0, nullptr, &address).release()),
      FailsWith(absl::StatusCode::kResourceExhausted, "out of memory"));
  EXPECT_THAT(StatusOf(table_.Allocate(1, 99, nullptr, &address).release()),
              FailsWith(absl::StatusCode::kInvalidArgument, "99"));
}

}  // namespace
}  // namespace tandem::test
