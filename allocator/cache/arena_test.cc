// Tests which deferred frees an Arena completes, and how many events it polls
// to find them.

#include "tandem/allocator/cache/arena.h"

#include <vector>

#include "allocator/testing/helpers.h"
#include "tandem/allocator/address/spin_lock.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

// The state of an event that counts how often it is polled.
class CountingEvent final : public tandem::internal::ValueState<void> {
 public:
  void Poll() override { ++polls; }

  int polls = 0;
};

class ArenaTest : public ::testing::Test {
 protected:
  static constexpr int kCount = 500;
  static constexpr size_t kBlockBytes = 256;

  // The arena would keep its memory for as long as the event is pending.
  ~ArenaTest() override { stalled_->Finalize(absl::OkStatus()); }

  // Frees kCount blocks that stream 1 never finishes with.
  void DeferBehindAStalledStream(bool awaitable) {
    for (int i = 0; i < kCount; ++i) {
      arena_.Free(arena_.Grow(kBlockBytes), /*stream_id=*/0,
                  {{1, Event::FromState(stalled_), awaitable}});
    }
  }

  int CountDeferred() const {
    int count = 0;
    arena_.ForEachDeferredFree([&](const Arena::Range&) { ++count; });
    return count;
  }

  // Makes a request that no cached memory can serve.
  void Miss(bool can_wait) {
    EXPECT_EQ(arena_.TakeCached(32 * kMiB, can_wait), nullptr);
  }

  const Ref<CountingEvent> stalled_ = MakeRef<CountingEvent>();
  SpinLock lock_;
  const SpinLockHolder holder_{lock_};
  Arena arena_{
      NewPagedSpace(NewPrivateBacking(64 * kMiB).value(), 64 * kMiB, lock_),
      /*keeps_memory=*/false};
};

TEST_F(ArenaTest, AMissDoesNotPollEveryDeferredFree) {
  DeferBehindAStalledStream(/*awaitable=*/false);
  for (int i = 0; i < kCount; ++i) Miss(/*can_wait=*/i % 2 == 0);
  EXPECT_LT(stalled_->polls, 6 * kCount);
  EXPECT_EQ(CountDeferred(), kCount);
}

TEST_F(ArenaTest, AStalledStreamHoldsUpOnlyTheBlocksThatItUses) {
  DeferBehindAStalledStream(/*awaitable=*/true);
  Promise<> end;
  arena_.Free(arena_.Grow(kBlockBytes), /*stream_id=*/0,
              {{2, end.future()}, {1, Event::FromState(stalled_)}});
  arena_.Free(arena_.Grow(kBlockBytes), /*stream_id=*/0, {{2, end.future()}});
  end.Set();
  Miss(/*can_wait=*/false);
  EXPECT_EQ(CountDeferred(), kCount + 1);
  Miss(/*can_wait=*/true);
  EXPECT_EQ(CountDeferred(), 0);
}

TEST_F(ArenaTest, TrimmingFindsUsesThatFinishOutOfOrder) {
  DeferBehindAStalledStream(/*awaitable=*/true);
  Promise<> end;
  arena_.Free(arena_.Grow(kBlockBytes), /*stream_id=*/0, {{1, end.future()}});
  end.Set();
  arena_.Trim(0);
  EXPECT_EQ(CountDeferred(), kCount);
}

TEST_F(ArenaTest, IdleRangesAreReusedAndNeverCauseAMiss) {
  Arena::Range* const first = arena_.Grow(kBlockBytes);
  const size_t reserved = arena_.space().reserved_bytes();
  std::vector<Arena::Range*> ranges = {first};
  while (Arena::Range* range = arena_.TakeCached(kBlockBytes, false)) {
    ranges.push_back(range);
  }
  for (Arena::Range* range : ranges) arena_.FreeIdle(range);
  EXPECT_EQ(arena_.TakeIdle(kBlockBytes), ranges.back());
  arena_.FreeIdle(ranges.back());
  // This needs the idle ranges to be merged with the rest.
  EXPECT_NE(arena_.TakeCached(reserved, false), nullptr);
}

TEST_F(ArenaTest, TrimmingReturnsTheMemoryOfIdleRanges) {
  arena_.FreeIdle(arena_.Grow(kBlockBytes));
  arena_.Trim(0);
  EXPECT_EQ(arena_.space().reserved_bytes(), 0);
}

}  // namespace
}  // namespace tandem::allocator
