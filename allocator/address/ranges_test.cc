// Tests Ranges, which tracks the free parts of an address range.

#include "tandem/allocator/address/ranges.h"

#include <algorithm>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

// The [begin, end) of each of several ranges.
using Runs = std::vector<std::pair<size_t, size_t>>;

// Returns the free ranges, from the first to the last.
Runs FreeRuns(const Ranges& ranges) {
  Runs runs;
  ranges.ForEachFree([&](const Ranges::Range& range) {
    runs.emplace(runs.begin(), range.offset(), range.end());
    return true;
  });
  return runs;
}

// The model is a map of the live ranges. After every step, the free ranges must
// be exactly the gaps between them, and Take must succeed if any gap is large
// enough.
TEST(RangesTest, RandomUseMatchesAModel) {
  constexpr size_t kCapacity = 1 << 20;
  Ranges ranges(0, kCapacity);
  std::map<size_t, Ranges::Range*> live;
  std::mt19937 random(1);
  for (int step = 0; step < 10'000; ++step) {
    Runs gaps;
    size_t end = 0;
    size_t largest = 0;
    for (const auto& [offset, range] : live) {
      ASSERT_GE(offset, end);
      if (offset > end) gaps.emplace_back(end, offset);
      end = range->end();
    }
    if (end < kCapacity) gaps.emplace_back(end, kCapacity);
    ASSERT_EQ(FreeRuns(ranges), gaps);
    for (const auto& gap : gaps) {
      largest = std::max(largest, gap.second - gap.first);
    }

    if (live.empty() || random() % 5 < 3) {
      const size_t size =
          Ranges::kMinSize * (1 + random() % (1 << (random() % 12)));
      Ranges::Range* range = ranges.Take(size);
      ASSERT_EQ(range != nullptr, size <= largest);
      if (range == nullptr) continue;
      ASSERT_EQ(range->size(), size);
      ASSERT_TRUE(live.emplace(range->offset(), range).second);
    } else {
      live.extract(std::next(live.begin(), random() % live.size()))
          .mapped()
          ->Free();
    }
  }
}

TEST(RangesTest, PrefersAHoleToTheEnd) {
  Ranges ranges(0, 1 << 20);
  Ranges::Range* first = ranges.Take(8256);
  ranges.Take(64);
  first->Free();
  EXPECT_EQ(ranges.Take(8256)->offset(), 0);
}

TEST(RangesTest, SegmentsNeverMerge) {
  Ranges ranges(0, 0);
  ranges.AddSegment(4096, 1024);
  ranges.AddSegment(5120, 1024);
  ranges.AddSegment(1024, 512);
  EXPECT_EQ(ranges.Take(2048), nullptr);
  Ranges::Range* range = ranges.Take(768);
  range->Free();
  EXPECT_THAT(FreeRuns(ranges), ElementsAre(Pair(4096, 5120), Pair(5120, 6144),
                                            Pair(1024, 1536)));
  const Ranges::Range* middle = nullptr;
  ranges.ForEachFree([&](const Ranges::Range& free_range) {
    middle = &free_range;
    return free_range.offset() != 5120;
  });
  ranges.RemoveSegment(*middle);
  EXPECT_EQ(ranges.Take(1024)->offset(), 4096);
  EXPECT_EQ(ranges.Take(1024), nullptr);
  EXPECT_THAT(FreeRuns(ranges), ElementsAre(Pair(1024, 1536)));
}

}  // namespace
}  // namespace tandem::allocator
