// Pressure, traces, snapshots and the pmr adaptor.

#include <memory_resource>
#include <stdexcept>
#include <string>
#include <vector>

#include "allocator/testing/units.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/allocator/memory_resource.h"
#include "tandem/core/os/memory.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

CachingAllocator NewAllocator(Options options = {}) {
  return CachingAllocator::Create(Device::Cpu(), std::move(options)).value();
}

// An exporter may claim any size.
TEST(MappingTest, RefusesASizeThatWouldWrapAround) {
  EXPECT_THAT(Mapping::Reserve(SIZE_MAX, PageSize()).status(),
              FailsWith(StatusCode::kResourceExhausted, "cannot reserve"));
}

// A device that several allocators draw on. It touches no memory.
class RationedBacking final : public PagedBacking {
 public:
  explicit RationedBacking(size_t& free_bytes) : free_bytes_(free_bytes) {}
  Layout layout() const override {
    return {addresses_.data(), addresses_.size(), kMiB};
  }
  absl::Status Commit(size_t /*offset*/, size_t bytes) override {
    if (bytes > free_bytes_) {
      return absl::ResourceExhaustedError("the device is full");
    }
    free_bytes_ -= bytes;
    return absl::OkStatus();
  }
  void Release(size_t /*offset*/, size_t bytes) override {
    free_bytes_ += bytes;
  }

 private:
  size_t& free_bytes_;
  const Mapping addresses_ = Mapping::Reserve(1024 * kMiB, kMiB).value();
};

TEST(PressureTest, TwoLibrariesShareOneDevice) {
  size_t free_bytes = 100 * kMiB;
  const CachingAllocator first =
      NewAllocator({.backing = std::make_shared<RationedBacking>(free_bytes)});
  std::vector<size_t> requests;
  const auto on_pressure = [&](size_t bytes) {
    requests.push_back(bytes);
    first.Trim();
  };
  const CachingAllocator second =
      NewAllocator({.backing = std::make_shared<RationedBacking>(free_bytes),
                    .on_pressure = on_pressure});
  ASSERT_OK(first.Allocate(80 * kMiB));
  ASSERT_OK_AND_ASSIGN(const Storage held, second.Allocate(20 * kMiB));
  EXPECT_THAT(requests, ElementsAre());
  EXPECT_OK(second.Allocate(80 * kMiB));
  EXPECT_THAT(second.Allocate(81 * kMiB),
              FailsWith(StatusCode::kResourceExhausted, "the device is full"));
  EXPECT_THAT(requests, ElementsAre(80 * kMiB, 81 * kMiB));
}

TEST(PressureTest, CallbackMayFreeAllocateAndThrow) {
  const CachingAllocator* self = nullptr;
  Storage cached;
  int calls = 0;
  const auto on_pressure = [&](size_t bytes) {
    ++calls;
    EXPECT_FALSE(self->Allocate(bytes).ok());
    if (cached.size() == 0) throw std::runtime_error("nothing to give");
    cached = Storage();
  };
  const CachingAllocator allocator =
      NewAllocator({.limit_bytes = 2 * kMiB, .on_pressure = on_pressure});
  self = &allocator;
  cached = allocator.Allocate(2 * kMiB).value();
  ASSERT_OK_AND_ASSIGN(const Storage block, allocator.Allocate(2 * kMiB));
  EXPECT_THAT(allocator.Allocate(1),
              FailsWith(StatusCode::kResourceExhausted,
                        "pressure callback.*nothing to give"));
  EXPECT_EQ(calls, 2);
}

TEST(PressureTest, CallbackRunsAgainWhileItFreesSomething) {
  std::vector<Storage> cached;
  const CachingAllocator allocator =
      NewAllocator({.limit_bytes = 8 * kMiB,
                    .on_pressure = [&](size_t) { cached.pop_back(); }});
  while (cached.size() < 4) {
    cached.push_back(allocator.Allocate(2 * kMiB).value());
  }
  EXPECT_OK(allocator.Allocate(6 * kMiB));
  EXPECT_EQ(cached.size(), 1);
}

TEST(PressureTest, LimitThatIsNoWholePageIsExplained) {
  EXPECT_THAT(NewAllocator({.limit_bytes = kMiB}).Allocate(64),
              FailsWith(StatusCode::kResourceExhausted,
                        "run is 0 and the limit 1048576, which is 0 in whole "
                        "units of 2097152"));
}

TEST(PressureTest, BackingThatThrowsIsAnErrorAndServesOneAllocator) {
  class Throwing final : public SegmentBacking {
    absl::StatusOr<std::byte*> Allocate(size_t /*bytes*/) override {
      throw std::runtime_error("no more");
    }
    void Free(std::byte* /*data*/, size_t /*bytes*/) override {}
  };
  const Options options = {.backing = std::make_shared<Throwing>()};
  EXPECT_THAT(NewAllocator(options).Allocate(64),
              FailsWith(StatusCode::kResourceExhausted, "no more"));
  EXPECT_THAT(CachingAllocator::Create(Device::Cpu(), options),
              FailsWith(StatusCode::kInvalidArgument, "another allocator"));
}

TEST(TraceTest, StartsWithTheLiveBlocksAndStopsWhenFull) {
  const CachingAllocator allocator = NewAllocator();
  ASSERT_OK(allocator.Allocate(1));
  Storage early = allocator.Allocate(100).value();
  allocator.StartTrace(/*max_events=*/4);
  const Storage empty = allocator.Allocate(0).value();
  early = Storage();
  ASSERT_OK(allocator.Allocate(7));
  const Trace trace = allocator.StopTrace();
  EXPECT_EQ(trace.ToCsv(),
            "Incomplete: the last 1 events were dropped\n"
            "op,id,bytes,stream\nalloc,2,100,0\nalloc,3,0,0\nfree,2,0,0\nalloc,"
            "4,7,0\n");
  EXPECT_EQ(trace.dropped_events, 1);
  EXPECT_THAT(allocator.StopTrace().events, ElementsAre());
}

TEST(SnapshotTest, BlocksFillEachRunOfPages) {
  using enum Snapshot::State;
  const Stream stalled = Device::HostStreams().default_stream();
  Promise<> stall;
  stall.future().WaitOn(stalled);
  const CachingAllocator allocator = NewAllocator();
  const Storage first = allocator.Allocate(100).value();
  Storage middle = allocator.Allocate(6 * kMiB).value();
  allocator.Allocate(64)->RecordStream(stalled);
  middle = Storage();
  allocator.Trim();

  const auto base = reinterpret_cast<uintptr_t>(first.data());
  EXPECT_THAT(
      allocator.TakeSnapshot().segments,
      ElementsAre(
          FieldsAre(
              base, 2 * kMiB,
              ElementsAre(FieldsAre(base, 128, 100, kLive),
                          FieldsAre(base + 128, 2 * kMiB - 128, 0, kFree))),
          FieldsAre(base + 6 * kMiB, 2 * kMiB,
                    ElementsAre(FieldsAre(_, 128, 0, kFree),
                                FieldsAre(_, 64, 0, kPending),
                                FieldsAre(_, 2 * kMiB - 192, 0, kFree)))));
}

TEST(SnapshotTest, PickleHasPythonsEncoding) {
  using std::string_literals::operator""s;
  EXPECT_EQ(Snapshot().ToPickle(),
            "\x80\x02}(X\x08\0\0\0segments]X\x0d\0\0\0device_traces](]eu."s);
  const Snapshot snapshot = {
      .trace = {.events = std::vector<TraceEvent>(1001, {.bytes = 0x0102})}};
  const std::string pickle = snapshot.ToPickle();
  EXPECT_THAT(pickle,
              HasSubstr("X\x04\0\0\0size\x8a\x08\x02\x01\0\0\0\0\0\0"s));
  EXPECT_THAT(pickle, HasSubstr("ue(}("));  // The second batch.
}

TEST(MemoryResourceTest, ServesContainersAndAnyAlignment) {
  const CachingAllocator allocator = NewAllocator({.limit_bytes = 4 * kMiB});
  ASSERT_OK_AND_ASSIGN(const auto resource, MemoryResource::Create(allocator));
  {
    std::pmr::vector<int> values(1000, 7, resource.get());
    EXPECT_EQ(allocator.stats().live_bytes, 4064);
    void* aligned = resource->allocate(1, 8192);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(aligned) % 8192, 0);
    resource->deallocate(aligned, 1, 8192);
    EXPECT_THAT([&] { values.resize(2 * kMiB); },
                ::testing::ThrowsMessage<std::bad_alloc>(
                    HasSubstr("4064 bytes are live")));
  }
  EXPECT_EQ(allocator.stats().live_bytes, 0);
  EXPECT_THAT(MemoryResource::Create(
                  CachingAllocator::Create(Device::HostStreams()).value()),
              FailsWith(StatusCode::kInvalidArgument, "not the CPU"));
}

}  // namespace
}  // namespace tandem::allocator
