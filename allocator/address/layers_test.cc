#include <algorithm>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "tandem/allocator/address/page_table.h"
#include "tandem/allocator/address/ranges.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/allocator/streams/stream_order.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::SizeIs;

using Runs = std::vector<std::pair<size_t, size_t>>;

Runs FreeRuns(const Ranges& ranges) {
  Runs runs;
  ranges.ForEachFree([&](const Ranges::Range& range) {
    runs.emplace(runs.begin(), range.offset(), range.end());
    return true;
  });
  return runs;
}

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

TEST(StreamOrderTest, UsesFollowBytesThroughSplitsAndMerges) {
  Promise<> first;
  Promise<> second;
  StreamOrder order;
  order.Retire(0, 300, {{1, first.future()}});
  order.Retire(300, 400, {{2, second.future()}});

  EXPECT_THAT(order.Claim(100, 200, /*stream_id=*/1), IsEmpty());
  Runs unused;
  order.ForEachUnused(50, 500, [&](size_t begin, size_t end) {
    unused.emplace_back(begin, end);
  });
  EXPECT_THAT(unused, ElementsAre(Pair(100, 200), Pair(400, 500)));
  EXPECT_THAT(order.Claim(250, 350, /*stream_id=*/3), SizeIs(2));
  EXPECT_THAT(order.Claim(0, 100, /*stream_id=*/2), SizeIs(1));
  second.Set();
  EXPECT_THAT(order.Claim(350, 400, /*stream_id=*/3), IsEmpty());
  EXPECT_FALSE(order.empty());
  first.Set();
  order.ForgetFinished();
  EXPECT_TRUE(order.empty());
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

TEST(PageTableTest, FindsTheRunsThatWouldChange) {
  PageTable pages(/*base=*/1000, /*page_size=*/16);
  pages.Mark({1000, 80}, /*committed=*/true);
  EXPECT_THAT(pages.CommittedWithin(1001, 1049),
              ElementsAre(FieldsAre(1016, 32)));
  pages.Mark({1016, 32}, /*committed=*/false);
  EXPECT_EQ(pages.MissingBytes(1000, 1096), 48);
  EXPECT_EQ(pages.MissingBytes(1016, 1017), 16);
  EXPECT_THAT(pages.MissingUnder(1001, 1081),
              ElementsAre(FieldsAre(1016, 32), FieldsAre(1080, 16)));
}

TEST(SharedBackingTest, AnotherMappingSeesItUntilPagesAreDetached) {
  ASSERT_OK_AND_ASSIGN(const auto backing, SharedBacking::Create(1));
  ASSERT_OK(backing->Commit(0, kHostPageSize));
  ASSERT_OK_AND_ASSIGN(const Mapping peer, Mapping::OfFile(backing->fd()));
  const std::byte* own = backing->layout().base;
  ASSERT_OK(backing->Detach(PageSize(), PageSize()));
  std::fill_n(peer.data(), 3 * PageSize(), std::byte{7});
  EXPECT_EQ(own[PageSize() - 1], std::byte{7});
  EXPECT_EQ(own[PageSize()], std::byte{0});
  EXPECT_EQ(own[2 * PageSize()], std::byte{7});
  backing->Release(0, kHostPageSize);
  EXPECT_EQ(peer.data()[0], std::byte{0});
}

}  // namespace
}  // namespace tandem::allocator
