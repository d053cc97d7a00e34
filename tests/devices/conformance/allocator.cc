// Device conformance cases for the caching allocator: when a freed block may be
// reused on another stream, and what happens when memory runs out. Each
// MemoryKindTest runs on both kinds of backing.

#include <optional>
#include <vector>

#include "tandem/tests/devices/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using allocator::CachingAllocator;
using ::testing::ElementsAre;

// Allocates a block on `stream`, queues a write to it on `user`, which the
// caller has stalled, and frees it. The use is recorded through a small view in
// the middle of the block. Returns the block's address.
void* DropBlockInUse(const Allocator& allocator, size_t bytes,
                     const Stream& stream, const Stream& user) {
  const Storage block = allocator.Allocate(bytes, stream).value();
  BytesOf(block).Slice(0, bytes / 2, bytes / 2 + 10)->RecordStream(user);
  Fill(block, 1, user);
  return block.data();
}

TEST_P(MemoryKindTest, StreamRecordedOnAViewProtectsTheWholeBlock) {
  const CachingAllocator allocator = NewAllocator();
  WarmUp(allocator, {2 * kMiB}, stream_);
  Stall stall(other_);
  void* const dropped = DropBlockInUse(allocator, 2 * kMiB, stream_, other_);
  ASSERT_OK_AND_ASSIGN(const Storage block,
                       allocator.Allocate(2 * kMiB, stream_));
  EXPECT_EQ(block.data(), dropped);
  EXPECT_FALSE(Fill(block, 2, stream_).WaitFor(kMoment));
  stall.End();
  ASSERT_OK(other_.Synchronize());
  EXPECT_THAT(ValuesIn(block, stream_), ElementsAre(2));
}

TEST_P(MemoryKindTest, BlockMovesFromItsOwnStalledStreamToAnother) {
  const CachingAllocator allocator = NewAllocator();
  const Stream third = device_.NewStream().value();
  WarmUp(allocator, {2 * kMiB, kMiB / 2}, stream_);
  Stall stall(stream_);
  void* const dropped = DropBlockInUse(allocator, 2 * kMiB, stream_, stream_);
  // Split the freed block between two streams. Both parts must wait for the
  // pending write, or it would overwrite their values.
  const Storage low = allocator.Allocate(kMiB + 4096, other_).value();
  const Storage high = allocator.Allocate(kMiB / 2, third).value();
  EXPECT_EQ(low.data(), dropped);
  Fill(low, 2, other_).WaitFor(kMoment);
  Fill(high, 3, third).WaitFor(kMoment);
  stall.End();
  ASSERT_OK(stream_.Synchronize());
  EXPECT_THAT(ValuesIn(low, other_), ElementsAre(2));
  EXPECT_THAT(ValuesIn(high, third), ElementsAre(3));
}

TEST_P(MemoryKindTest, NewOwnerDoesNotWaitWhileOtherMemoryIsAtHand) {
  if (HasOneHardwareQueue()) GTEST_SKIP() << kNeedsSeveralQueues;
  const CachingAllocator allocator = NewAllocator();
  WarmUp(allocator, {1024}, stream_);
  const Stall stall(other_);
  void* const dropped = DropBlockInUse(allocator, 1024, stream_, other_);
  const Storage block = allocator.Allocate(1024, stream_).value();
  EXPECT_NE(block.data(), dropped);
  EXPECT_OK(Fill(block, 2, stream_).Wait());
}

TEST_P(MemoryKindTest, OnlyBlockThatFitsStillWaitsOnAnotherStream) {
  const CachingAllocator allocator = NewAllocator({.limit_bytes = 8 * kMiB});
  const Storage held = allocator.Allocate(4 * kMiB, stream_).value();
  WarmUp(allocator, {4 * kMiB}, stream_);
  const Stall stall(other_);
  DropBlockInUse(allocator, 4 * kMiB, stream_, other_);
  EXPECT_OK(allocator.Allocate(4 * kMiB, stream_));
}

// The request for 8 MiB fits the limit only once the freed 4 MiB, which a
// stalled stream still uses, have gone back to the backing. Live blocks lie
// after the freed one, so it cannot simply be extended.
TEST_P(MemoryKindTest, RequestWaitsForMemoryThatMustBeReturnedFirst) {
  const CachingAllocator allocator = NewAllocator({.limit_bytes = 12 * kMiB});
  std::optional<Storage> first = allocator.Allocate(4 * kMiB, other_).value();
  const Storage separator = allocator.Allocate(2 * kMiB, stream_).value();
  const Storage second_separator =
      allocator.Allocate(2 * kMiB, stream_).value();
  Stall stall(other_);
  Fill(*first, 1, other_);
  first.reset();
  ThreadPool thread(1);
  const Future<> allocated = Future<>().Then(
      thread, [&] { return allocator.Allocate(8 * kMiB, stream_).status(); });
  EXPECT_FALSE(allocated.WaitFor(kMoment));
  stall.End();
  EXPECT_OK(allocated.Wait());
}

// Scatters small live blocks through 64 MiB of cached memory. They must not pin
// all of it: a large request still has to fit the limit.
TEST_P(MemoryKindTest, SmallBlocksCutFromAHugeOneLeaveRoomAtTheLimit) {
  const CachingAllocator allocator = NewAllocator({.limit_bytes = 64 * kMiB});
  WarmUp(allocator, {64 * kMiB}, stream_);
  std::vector<Storage> small;
  std::vector<Storage> temporary;
  for (int i = 0; i < 7; ++i) {
    small.push_back(allocator.Allocate(512, stream_).value());
    Fill(small.back(), 9, stream_);
    temporary.push_back(allocator.Allocate(8 * kMiB, stream_).value());
  }
  temporary.clear();
  EXPECT_OK(allocator.Allocate(40 * kMiB, stream_));
  EXPECT_LE(allocator.stats().peak_reserved_bytes, 64 * kMiB);
  for (const Storage& block : small) {
    EXPECT_THAT(ValuesIn(block, stream_), ElementsAre(9));
  }
}

TEST_P(MemoryKindTest, SmallStepWorksAfterALargeOneRanOut) {
  const CachingAllocator allocator = NewAllocator({.limit_bytes = 32 * kMiB});
  const Storage weights = allocator.Allocate(6 * kMiB, stream_).value();
  const auto step = [&](size_t bytes) -> absl::Status {
    std::vector<Storage> activations;
    for (int layer = 0; layer < 4; ++layer) {
      TANDEM_ASSIGN_OR_RETURN(Storage block,
                              allocator.Allocate(bytes, stream_));
      Fill(block, 1, stream_);
      activations.push_back(std::move(block));
    }
    return absl::OkStatus();
  };
  const absl::Status failure = step(10 * kMiB);
  EXPECT_THAT(failure, FailsWith(StatusCode::kResourceExhausted,
                                 "allocate 10485760 bytes; 27262976 bytes are "
                                 "live, 0 cached and 0 pending"));
  EXPECT_EQ(allocator.stats().live_bytes, 6 * kMiB);
  // Two blocks of 6 MiB would not fit a segment that was made for one of 10.
  EXPECT_OK(step((GetParam() == MemoryKind::kSegments ? 5 : 6) * kMiB));
}

TEST_P(MemoryKindTest, PeakDoesNotDependOnHowFarAheadTheHostRuns) {
  const auto peak_after = [&](int operations) {
    AwaitDroppedAllocators();
    const CachingAllocator allocator = NewAllocator();
    WarmUp(allocator, {kMiB / 2}, stream_);
    Stall stall(other_);
    for (int i = 0; i < operations; ++i) {
      const Storage input = allocator.Allocate(kMiB / 2, stream_).value();
      input.RecordStream(other_);
      other_.Fill(input.data(), 1, 64);
    }
    stall.End();
    EXPECT_OK(stream_.Synchronize());
    EXPECT_OK(other_.Synchronize());
    return allocator.stats().peak_reserved_bytes;
  };
  // A GPU takes only so much queued work before a launch blocks the host.
  const int many = IsRealGpu() ? 200 : 1000;
  EXPECT_EQ(peak_after(many), peak_after(3));
}

// Two allocators stand for two libraries on one device. When ours runs short,
// its pressure callback frees a block of its own and trims the other's cache.
TEST_P(MemoryKindTest, TwoLibrariesShareByLimitTrimAndPressure) {
  const CachingAllocator theirs = NewAllocator({.limit_bytes = 16 * kMiB});
  ASSERT_OK(theirs.Allocate(16 * kMiB, stream_));
  EXPECT_THAT(theirs.Allocate(17 * kMiB, stream_),
              FailsWith(StatusCode::kResourceExhausted, "the limit 16777216"));
  ASSERT_OK(stream_.Synchronize());

  std::optional<Storage> cached;
  const CachingAllocator ours =
      NewAllocator({.limit_bytes = 8 * kMiB, .on_pressure = [&](size_t) {
                      cached.reset();
                      theirs.Trim();
                    }});
  cached = ours.Allocate(6 * kMiB, stream_).value();
  EXPECT_EQ(theirs.stats().reserved_bytes, 16 * kMiB);
  EXPECT_OK(ours.Allocate(8 * kMiB, stream_));
  EXPECT_EQ(theirs.stats().reserved_bytes, 0);
}

TEST_P(MemoryKindTest, MemoryOutlivesTheAllocatorWhileAStreamUsesIt) {
  std::optional<CachingAllocator> allocator = NewAllocator();
  WarmUp(*allocator, {kMiB}, stream_);
  Stall stall(other_);
  DropBlockInUse(*allocator, kMiB, stream_, other_);
  allocator.reset();
  stall.End();
  EXPECT_OK(other_.Synchronize());
}

TEST_P(MemoryKindTest, HostFunctionMayDropTheLastHandles) {
  std::optional<Stream> stream = device_.NewStream().value();
  std::optional<Storage> block = NewAllocator().Allocate(kMiB, *stream).value();
  EXPECT_OK(other_
                .Enqueue([&] {
                  block.reset();
                  stream.reset();
                })
                .Wait());
}

TEST_P(MemoryKindTest, BadSizesLeaveItUsable) {
  for (const size_t limit : {4 * kMiB, SIZE_MAX}) {
    const CachingAllocator allocator = NewAllocator({.limit_bytes = limit});
    EXPECT_EQ(allocator.Allocate(0)->size(), 0);
    for (const size_t bytes :
         {size_t{1} << 50, size_t{1} << 63, SIZE_MAX - 63, SIZE_MAX}) {
      EXPECT_THAT(allocator.Allocate(bytes),
                  FailsWith(StatusCode::kResourceExhausted,
                            absl::StrFormat("allocate %d bytes", bytes)));
    }
    EXPECT_OK(allocator.Allocate(4 * kMiB));
  }
}

// A request for 33 MiB must be rounded to the next 2 MiB, not to a power of
// two.
TEST_F(DeviceTest, PinnedMemoryWastesLessThanAPageOfASegment) {
  const CachingAllocator pinned = NewAllocator({.memory = MemoryKind::kPinned});
  EXPECT_TRUE(pinned.device().is_cpu());
  const Storage block = pinned.Allocate(33 * kMiB).value();
  EXPECT_EQ(pinned.stats().reserved_bytes, 34 * kMiB);
  const Storage rest = pinned.Allocate(kMiB / 2).value();
  EXPECT_LE(pinned.stats().reserved_bytes, 36 * kMiB);
}

}  // namespace
}  // namespace tandem::test
