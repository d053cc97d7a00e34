#include "tandem/tests/harness/distributed.h"

namespace tandem::test {
namespace {

// Each rank runs this, in a process of its own.
absl::StatusOr<int> CountRanks(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  int count[] = {1};
  const Tensor tensor = Tensor::Borrow(absl::MakeSpan(count));
  TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor).Wait());
  return count[0];
}

TEST_P(DistributedTest, EveryRankGetsTheSum) {
  EXPECT_THAT(RunRanks(GetParam(), CountRanks),
              ::testing::Each(IsOkAndHolds(GetParam().size)));
}

}  // namespace
}  // namespace tandem::test
