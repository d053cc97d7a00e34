// Tests StreamOrder, which tracks the pending uses of freed bytes. Promises
// stand in for the events of streams.

#include "tandem/allocator/streams/stream_order.h"

#include <utility>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::allocator {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::SizeIs;

TEST(StreamOrderTest, UsesFollowBytesThroughSplitsAndMerges) {
  Promise<> first;
  Promise<> second;
  StreamOrder order;
  // Stream 1 still uses the bytes [0, 300), and stream 2 the bytes [300, 400).
  order.AddUses(0, 300, {{1, first.future()}});
  order.AddUses(300, 400, {{2, second.future()}});

  // A stream need not wait for its own use.
  EXPECT_THAT(order.AcquireForStream(100, 200, /*stream_id=*/1), IsEmpty());
  std::vector<std::pair<size_t, size_t>> unused;
  order.ForEachUnused(50, 500, [&](size_t begin, size_t end) {
    unused.emplace_back(begin, end);
  });
  EXPECT_THAT(unused, ElementsAre(Pair(100, 200), Pair(400, 500)));
  // Bytes from both spans need both uses to finish.
  EXPECT_THAT(order.AcquireForStream(250, 350, /*stream_id=*/3), SizeIs(2));
  EXPECT_THAT(order.AcquireForStream(0, 100, /*stream_id=*/2), SizeIs(1));
  second.Set();
  EXPECT_THAT(order.AcquireForStream(350, 400, /*stream_id=*/3), IsEmpty());
  EXPECT_FALSE(order.empty());
  first.Set();
  order.ForgetFinished();
  EXPECT_TRUE(order.empty());
}

}  // namespace
}  // namespace tandem::allocator
