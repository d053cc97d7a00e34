// Tests the layout of memory that a Snapshot reports, and its pickle format.

#include "tandem/allocator/snapshot.h"

#include <string>
#include <vector>

#include "allocator/testing/helpers.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

TEST(SnapshotTest, BlocksFillEachRunOfPages) {
  using enum Snapshot::State;
  const Stream stalled = Device::HostStreams().default_stream();
  Promise<> stall;
  stall.future().WaitOn(stalled);
  const CachingAllocator allocator = NewCpuAllocator();
  // Make a live block, a large free one whose whole pages Trim releases, and a
  // freed one that the stalled stream still uses. That leaves two runs of
  // pages.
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
  // Lists are written in batches of 1000, so the last event starts a second
  // one.
  EXPECT_THAT(pickle, HasSubstr("ue(}("));
}

}  // namespace
}  // namespace tandem::allocator
