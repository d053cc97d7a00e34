// How to test distributed code. A test has two halves: a function that runs on
// every rank and returns what it saw, and a TEST_P that asserts on those
// results. The tandem_distributed_test in BUILD repeats the test for each world
// size and backend that it lists. docs/guides/testing.md is the guide.

#include "tandem/tests/harness/distributed.h"

namespace tandem::test {
namespace {

// Sums a 1 from every rank, and returns the total. Each rank runs this function
// in a process of its own.
absl::StatusOr<int> CountRanks(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  int count[] = {1};
  const Tensor tensor = Tensor::Borrow(absl::MakeSpan(count));
  TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor).Wait());
  return count[0];
}

// GetParam() describes one job: its size and its backend. RunRanks starts the
// processes, and returns what CountRanks returned in each.
TEST_P(DistributedTest, EveryRankGetsTheSum) {
  EXPECT_THAT(RunRanks(GetParam(), CountRanks),
              ::testing::Each(IsOkAndHolds(GetParam().size)));
}

}  // namespace
}  // namespace tandem::test
