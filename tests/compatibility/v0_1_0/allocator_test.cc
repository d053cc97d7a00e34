// Uses what //allocator declared in release 0.1.0, and compares the files that
// it writes with those that the release wrote.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/allocator/memory_resource.h"
#include "tandem/allocator/options.h"
#include "tandem/allocator/sharing.h"
#include "tandem/allocator/snapshot.h"
#include "tandem/allocator/stats.h"
#include "tandem/allocator/trace.h"
#include "tandem/core/backing.h"
#include "tandem/core/device_memory.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

using allocator::CachingAllocator;
using allocator::Snapshot;

constexpr size_t kPage = 4096;
constexpr char kSamples[] = "tests/compatibility/v0_1_0/testdata/";

// Pages of an array, which always have memory. It counts the committed bytes.
struct ArrayPages final : PagedBacking {
  Layout layout() const override {
    return {
        .base = memory.data(), .capacity = memory.size(), .page_size = kPage};
  }
  absl::Status Commit(size_t /*offset*/, size_t bytes) override {
    committed += bytes;
    return absl::OkStatus();
  }
  void Release(size_t /*offset*/, size_t bytes) override { committed -= bytes; }

  alignas(kPage) mutable std::array<std::byte, 16 * kPage> memory;
  size_t committed = 0;
};

// Segments from the C library. It counts the allocated bytes.
struct HeapSegments : SegmentBacking {
  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    allocated += bytes;
    return static_cast<std::byte*>(std::aligned_alloc(kPage, bytes));
  }
  void Free(std::byte* data, size_t bytes) override {
    allocated -= bytes;
    std::free(data);
  }

  size_t allocated = 0;
};

// Overrides the optional methods of a backing too. Its descriptor is no real
// one, so no allocator is given it.
struct SharedSegments final : HeapSegments {
  size_t share_unit() const override { return kPage; }
  absl::Status Share(
      const std::byte* /*data*/, size_t bytes,
      absl::FunctionRef<absl::Status(const SharedPiece&)> send) override {
    return send({.fd = -1, .offset = 0, .bytes = bytes});
  }
};

TEST(AllocatorTest, PagedBackingAndEveryOption) {
  const auto pages = std::make_shared<ArrayPages>();
  size_t wanted = 0;
  const allocator::Options options = {
      .limit_bytes = 8 * kPage,
      .memory = allocator::MemoryKind::kDefault,
      .backing = pages,
      .alignment = 256,
      .reclaim_timeout = kTimeout,
      .on_pressure = [&](size_t bytes) { wanted = bytes; },
      .for_graphs = false,
      .check_streams = false};
  const auto cache = CachingAllocator::Create(Device::Cpu(), options).value();
  EXPECT_FALSE(pages->Claim());
  EXPECT_TRUE(cache.Allocate(100).ok());
  const allocator::Stats expected = {.live_bytes = 0,
                                     .peak_live_bytes = 100,
                                     .reserved_bytes = pages->committed,
                                     .peak_reserved_bytes = pages->committed,
                                     .backing_calls = 1};
  const allocator::Stats stats = cache.stats();
  EXPECT_EQ(stats.live_bytes, expected.live_bytes);
  EXPECT_EQ(stats.peak_live_bytes, expected.peak_live_bytes);
  EXPECT_EQ(stats.reserved_bytes, expected.reserved_bytes);
  EXPECT_EQ(stats.peak_reserved_bytes, expected.peak_reserved_bytes);
  EXPECT_EQ(stats.backing_calls, expected.backing_calls);
  cache.Trim();
  EXPECT_EQ(pages->committed, 0);
  const Storage held = cache.Allocate(6 * kPage).value();
  EXPECT_TRUE(absl::IsResourceExhausted(cache.Allocate(4 * kPage).status()));
  EXPECT_EQ(wanted, 4 * kPage);
}

TEST(AllocatorTest, SegmentBacking) {
  const auto segments = std::make_shared<HeapSegments>();
  const auto cache =
      CachingAllocator::Create(Device::Cpu(), {.backing = segments}).value();
  EXPECT_TRUE(cache.Allocate(100).ok());
  EXPECT_TRUE(segments->allocated > 0 &&
              segments->allocated % SegmentBacking::kUnit == 0);
  cache.Trim();
  EXPECT_EQ(segments->allocated, 0);

  const auto accept = [](const SharedPiece&) { return absl::OkStatus(); };
  const std::unique_ptr<Backing> shared = std::make_unique<SharedSegments>();
  EXPECT_TRUE(shared->share_unit() == kPage && segments->share_unit() == 0);
  EXPECT_TRUE(Succeeds(shared->Share(nullptr, kPage, accept)));
  EXPECT_TRUE(absl::IsUnimplemented(segments->Share(nullptr, kPage, accept)));
}

TEST(AllocatorTest, KindsOfMemoryAndSharing) {
  for (const MemoryKind kind : {MemoryKind::kDefault, MemoryKind::kSegments,
                                MemoryKind::kShareable, MemoryKind::kPinned}) {
    const auto cache =
        CachingAllocator::Create(Device::Cpu(), {.memory = kind}).value();
    const Storage block = cache.Allocate(sizeof(int)).value();
    if (kind != MemoryKind::kShareable) continue;
    *static_cast<int*>(block.data()) = 7;
    const allocator::Offer offer = cache.Export(block).Wait().value();
    const Storage imported = allocator::Import(offer.handle()).value();
    EXPECT_EQ(*static_cast<int*>(imported.data()), 7);
    EXPECT_TRUE(allocator::Import(offer.handle(), Stream(), kTimeout).ok());
  }
}

TEST(AllocatorTest, StreamsAndContainers) {
  const auto checked =
      CachingAllocator::Create(Device::HostStreams(), {.check_streams = true})
          .value();
  EXPECT_TRUE(checked.Allocate(1).ok());
  EXPECT_TRUE(Succeeds(checked.CheckStreams()));
  EXPECT_TRUE(Succeeds(checked.RouteCaptures(std::nullopt)));

  const auto cache = CachingAllocator::Create(Device::Cpu()).value();
  const std::unique_ptr<std::pmr::memory_resource> resource =
      allocator::MemoryResource::Create(cache).value();
  const std::pmr::string text(100, 'a', resource.get());
  EXPECT_TRUE(cache.stats().live_bytes > text.size());
}

TEST(AllocatorTest, TracesAndSnapshots) {
  const auto cache = CachingAllocator::Create(Device::Cpu()).value();
  cache.StartTrace();
  const Storage block = cache.Allocate(100).value();
  const Snapshot snapshot = cache.TakeSnapshot();
  EXPECT_EQ(snapshot.segments.at(0).blocks.at(0).requested_bytes, 100);
  EXPECT_EQ(snapshot.trace.events.at(0).bytes, 100);
  cache.StartTrace(/*max_events=*/1);
  EXPECT_TRUE(cache.Allocate(1).ok());
  EXPECT_EQ(cache.StopTrace().dropped_events, 2);
}

// Returns the snapshot from which the release wrote the files in testdata.
Snapshot SampleSnapshot() {
  const allocator::TraceEvent event = {.is_free = false,
                                       .id = 1,
                                       .bytes = 100,
                                       .stream_id = 0,
                                       .address = 0x7F0000000000,
                                       .microseconds = 5};
  const Snapshot::Block live = {.address = event.address,
                                .bytes = 128,
                                .requested_bytes = 100,
                                .state = Snapshot::State::kLive};
  const uintptr_t next = live.address + live.bytes;
  const Snapshot::Segment segment = {
      .address = live.address,
      .bytes = 4096,
      .blocks = {live,
                 {next, 1024, 0, Snapshot::State::kPending},
                 {next + 1024, 2944, 0, Snapshot::State::kFree}}};
  const allocator::Trace trace = {.events = {event,
                                             {false, 2, 1000, 3, next, 6},
                                             {true, 2, 1000, 3, next, 9}},
                                  .dropped_events = 4};
  return {.segments = {segment}, .trace = trace};
}

// command_line_test.py has //tools/replay read this sample back.
TEST(StoredFormatTest, TraceIsWrittenAsInTheRelease) {
  EXPECT_EQ(SampleSnapshot().trace.ToCsv(),
            ReadFile(std::string(kSamples) + "trace.csv"));
}

TEST(StoredFormatTest, SnapshotIsWrittenAsInTheRelease) {
  EXPECT_EQ(SampleSnapshot().ToPickle(),
            ReadFile(std::string(kSamples) + "snapshot.pickle"));
}

}  // namespace
}  // namespace tandem::compatibility
