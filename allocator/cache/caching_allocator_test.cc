// Tests CachingAllocator on the CPU: reuse, fragmentation at the limit, bad
// requests, blocks that a stream still uses, and a backing that blocks.

#include "tandem/allocator/caching_allocator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "allocator/testing/helpers.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/core/tensor.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using absl::StatusCode;
using test::FailsWith;

// Returns whether each of the `size` bytes at `data` equals `value`.
bool IsFilledWith(const void* data, size_t size, char value) {
  const char* bytes = static_cast<const char*>(data);
  return size == 0 ||
         (bytes[0] == value && std::memcmp(bytes, bytes + 1, size - 1) == 0);
}

TEST(CachingAllocatorTest, SteadyUseMakesNoBackingCall) {
  for (const bool shared : {false, true}) {
    Options options;
    if (shared) options.backing = SharedBacking::Create(64 * kMiB).value();
    ASSERT_OK_AND_ASSIGN(const CachingAllocator allocator,
                         CachingAllocator::Create(Device::Cpu(), options));
    size_t calls = 0;
    for (int step = 0; step < 3; ++step) {
      ASSERT_OK_AND_ASSIGN(const Storage small, allocator.Allocate(100));
      ASSERT_OK_AND_ASSIGN(const Storage large, allocator.Allocate(5 * kMiB));
      std::memset(large.data(), step, large.size());
      EXPECT_EQ(reinterpret_cast<uintptr_t>(large.data()) % 64, 0);
      EXPECT_EQ(allocator.stats().live_bytes, 5 * kMiB + 100);
      if (step == 0) calls = allocator.stats().backing_calls;
    }
    allocator.Allocate(1).IgnoreError();
    EXPECT_EQ(allocator.stats().backing_calls, calls);
    EXPECT_EQ(allocator.stats().live_bytes, 0);
    EXPECT_EQ(allocator.stats().peak_live_bytes, 5 * kMiB + 100);
    allocator.Trim();
    EXPECT_EQ(allocator.stats().reserved_bytes, 0);
    EXPECT_EQ(allocator.stats().peak_reserved_bytes, 6 * kMiB);
  }
}

TEST(CachingAllocatorTest, ScatteredBlocksDoNotUseUpTheAddresses) {
  ASSERT_OK_AND_ASSIGN(
      const CachingAllocator allocator,
      CachingAllocator::Create(Device::Cpu(), {.limit_bytes = 1024 * kMiB}));
  const auto take = [&](size_t size) {
    return allocator.Allocate(size * kMiB);
  };
  // Leave two small live blocks far apart. The last request fits none of the
  // holes before them, and so needs addresses beyond the 1024 MiB limit.
  absl::StatusOr<Storage> large = take(480);
  const Storage first_survivor = take(2).value();
  large = Storage();
  large = take(500);
  absl::StatusOr<Storage> filler = take(480);
  const Storage second_survivor = take(2).value();
  large = filler = Storage();
  EXPECT_OK(take(900));
}

TEST(CachingAllocatorTest, MemoryAtTheEndOfAHoleIsFound) {
  ASSERT_OK_AND_ASSIGN(
      const CachingAllocator allocator,
      CachingAllocator::Create(Device::Cpu(), {.limit_bytes = 6 * kMiB}));
  Storage first = allocator.Allocate(3 * kMiB).value();
  ASSERT_OK_AND_ASSIGN(const Storage second, allocator.Allocate(kMiB));
  first = Storage();
  // To stay within the limit, this releases the page under the start of the
  // hole. Only the hole's end, which shares a page with `second`, still has
  // memory.
  ASSERT_OK_AND_ASSIGN(const Storage third, allocator.Allocate(4 * kMiB));
  ASSERT_OK_AND_ASSIGN(const Storage last, allocator.Allocate(kMiB));
  EXPECT_EQ(static_cast<char*>(last.data()) + kMiB, second.data());
}

TEST(CachingAllocatorTest, SharedMemoryBeyondTheHostsIsRefused) {
  EXPECT_THAT(CachingAllocator::Create(
                  Device::Cpu(),
                  {.limit_bytes = SIZE_MAX, .memory = MemoryKind::kShareable})
                  ->Allocate(size_t{1} << 61),
              FailsWith(StatusCode::kResourceExhausted, "the host has only"));
}

TEST(CachingAllocatorTest, BlocksOutliveTheAllocator) {
  const Storage block =
      CachingAllocator::Create(Device::Cpu())->Allocate(kMiB).value();
  std::memset(block.data(), 1, block.size());
  EXPECT_OK(block.allocator().Allocate(kMiB));
}

TEST(CachingAllocatorTest, BadRequestsLeaveItUsable) {
  ASSERT_OK_AND_ASSIGN(
      const CachingAllocator allocator,
      CachingAllocator::Create(Device::Cpu(), {.limit_bytes = 4 * kMiB}));
  ASSERT_OK_AND_ASSIGN(const Storage held, allocator.Allocate(kMiB));
  EXPECT_EQ(allocator.Allocate(0)->size(), 0);
  EXPECT_THAT(
      allocator.Allocate(SIZE_MAX),
      FailsWith(StatusCode::kResourceExhausted, "18446744073709551615 bytes"));
  EXPECT_THAT(allocator.Allocate(4 * kMiB),
              FailsWith(StatusCode::kResourceExhausted,
                        "4194304 bytes; 1048576 bytes are live, 1048576 cached "
                        "and 0 pending.*largest free run is 3145728"));
  EXPECT_THAT(allocator.Allocate(1, Device::HostStreams().default_stream()),
              FailsWith(StatusCode::kInvalidArgument, "another device"));
  EXPECT_THAT(CachingAllocator::Create(Device::Cpu(), {.alignment = 96}),
              FailsWith(StatusCode::kInvalidArgument, "not 96"));
  EXPECT_OK(allocator.Allocate(3 * kMiB));
}

TEST(CachingAllocatorTest, PagesComeBackFromBetweenLiveBlocksAtTheLimit) {
  ASSERT_OK_AND_ASSIGN(
      const CachingAllocator allocator,
      CachingAllocator::Create(Device::Cpu(), {.limit_bytes = 32 * kMiB}));
  std::vector<Storage> small;
  std::vector<Storage> large;
  for (int i = 0; i < 4; ++i) {
    small.push_back(allocator.Allocate(64).value());
    std::memset(small.back().data(), 9, 64);
    large.push_back(allocator.Allocate(8 * kMiB - 64).value());
  }
  large.clear();
  EXPECT_OK(allocator.Allocate(24 * kMiB));
  EXPECT_LE(allocator.stats().peak_reserved_bytes, 32 * kMiB);
  for (const Storage& block : small) {
    EXPECT_TRUE(IsFilledWith(block.data(), 64, 9));
  }
}

TEST(CachingAllocatorTest, SmallBlocksDoNotSplitTheHolesOfLargeOnes) {
  ASSERT_OK_AND_ASSIGN(const CachingAllocator allocator,
                       CachingAllocator::Create(Device::Cpu()));
  const void* hole = allocator.Allocate(100 * kMiB)->data();
  ASSERT_OK_AND_ASSIGN(const Storage small, allocator.Allocate(64));
  EXPECT_EQ(allocator.Allocate(100 * kMiB)->data(), hole);
}

// Provides a host stream, `stalled_`, that runs nothing until `stall_` is set.
class StalledStreamTest : public ::testing::Test {
 protected:
  StalledStreamTest() { stall_.future().WaitOn(stalled_); }

  // Allocates a block, queues a write to it on the stalled stream, and frees
  // it. Returns its address. The use is recorded through a slice, which must
  // protect the whole block.
  void* DropBlockInUse(const Allocator& allocator, size_t bytes) {
    const Tensor tensor =
        Tensor::Empty({static_cast<int64_t>(bytes)}, DType::kInt8, allocator)
            .value();
    tensor.Slice(0, 10, 20)->RecordStream(stalled_);
    stalled_.Enqueue(
        [data = tensor.data(), bytes] { std::memset(data, 1, bytes); });
    return tensor.data();
  }

  const Device device_ = Device::HostStreams();
  const Stream stalled_ = device_.NewStream().value();
  Promise<> stall_;
};

TEST_F(StalledStreamTest, CpuBlockIsWithheldUntilTheStreamPasses) {
  const Options options = {.limit_bytes = 2 * kMiB,
                           .reclaim_timeout = absl::Milliseconds(10)};
  ASSERT_OK_AND_ASSIGN(const CachingAllocator allocator,
                       CachingAllocator::Create(Device::Cpu(), options));
  void* dropped = DropBlockInUse(allocator, 2 * kMiB);
  allocator.Trim();
  EXPECT_THAT(allocator.Allocate(1),
              FailsWith(StatusCode::kResourceExhausted, "2097152 pending"));
  stall_.Set();
  ASSERT_OK(stalled_.Synchronize());
  EXPECT_EQ(allocator.Allocate(1)->data(), dropped);
}

// Allocates segments from the heap. Free sets `free_started`, and then blocks
// until the test sets `may_finish_free`.
class SlowBacking final : public SegmentBacking {
 public:
  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    return static_cast<std::byte*>(std::aligned_alloc(4096, bytes + 4096)) +
           misalignment;
  }
  void Free(std::byte* data, size_t /*bytes*/) override {
    free_started.Set();
    EXPECT_TRUE(may_finish_free.future().WaitFor(absl::Seconds(20)));
    std::free(data - misalignment);
  }

  // The bytes by which each segment is shifted from an aligned address.
  size_t misalignment = 0;
  Promise<> free_started;
  Promise<> may_finish_free;
};

TEST(CachingAllocatorTest, CachedRequestsGoOnWhileTheBackingBlocks) {
  const auto backing = std::make_shared<SlowBacking>();
  ASSERT_OK_AND_ASSIGN(
      const CachingAllocator allocator,
      CachingAllocator::Create(Device::Cpu(), {.backing = backing}));
  ASSERT_OK_AND_ASSIGN(const Storage small, allocator.Allocate(64));
  ASSERT_OK(allocator.Allocate(8 * kMiB));
  const std::jthread trimmer([&] { allocator.Trim(); });
  ASSERT_OK(backing->free_started.future().Wait());
  EXPECT_OK(allocator.Allocate(64));
  EXPECT_EQ(allocator.stats().live_bytes, 64);
  backing->may_finish_free.Set();
}

TEST(CachingAllocatorTest, MisalignedSegmentIsRefusedAndReturned) {
  const auto backing = std::make_shared<SlowBacking>();
  backing->misalignment = 8;
  backing->may_finish_free.Set();
  EXPECT_THAT(
      CachingAllocator::Create(Device::Cpu(), {.backing = backing})
          ->Allocate(1),
      FailsWith(StatusCode::kResourceExhausted, "is not aligned to 64"));
  EXPECT_TRUE(backing->free_started.future().IsReady());
}

TEST(CachingAllocatorTest, AnyHoleThatFitsIsFoundAtTheLimit) {
  ASSERT_OK_AND_ASSIGN(
      const CachingAllocator allocator,
      CachingAllocator::Create(Device::Cpu(), {.limit_bytes = 2 * kMiB}));
  std::vector<Storage> blocks;
  for (const size_t bytes : {kMiB / 2 + 64, size_t{64}, kMiB / 2, kMiB - 128}) {
    blocks.push_back(allocator.Allocate(bytes).value());
  }
  // Make two holes in one size class, of which the newer is too small.
  blocks[0] = Storage();
  blocks[2] = Storage();
  EXPECT_OK(allocator.Allocate(kMiB / 2 + 64));
}

}  // namespace
}  // namespace tandem::allocator
