// Cases for an NCCL group so large that its ranks are not all neighbours, and
// must pass signatures, failures and closes on.

#include <vector>

#include "absl/strings/str_cat.h"
#include "tandem/c10d/c10d.h"
#include "tandem/tests/conformance/backends/gpu_backends.h"
#include "tandem/tests/conformance/suite.h"
#include "tandem/tests/devices/cuda/driver_calls.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;

// Nine ranks form the teams 0 to 4 and 5 to 8. Rank 4 is a spare, and rank 8 is
// no neighbour of rank 0.
constexpr int kLargeGroup = 9;
constexpr int kSpareRank = 4;
constexpr int kFarRank = 8;

class NcclLargeGroupTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!IsOnTheDouble()) GTEST_SKIP() << "needs the double";
  }
};

// Sums the ranks' indices, sends one from the far rank to rank 0, and closes.
// Returns the sum once the communicator has been destroyed, and not aborted.
absl::StatusOr<std::vector<int>> SumSendAndClose(const Rank& rank) {
  const Player player(rank, kNcclBackendIndex);
  const Tensor sum = player.Ints({rank.index()});
  const Tensor message = player.Ints({rank.index()});
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(sum).Wait());
  if (rank.index() == kFarRank) {
    TANDEM_RETURN_IF_ERROR(player.group.Send(message, 0).Wait());
  } else if (rank.index() == 0) {
    TANDEM_RETURN_IF_ERROR(player.group.Recv(message, kFarRank).Wait());
    EXPECT_THAT(IntsIn(message), ElementsAre(kFarRank));
  }
  TANDEM_RETURN_IF_ERROR(player.group.Close());
  EXPECT_TRUE(PollUntil([] {
    return CallNcclDouble<int>("TandemDoubleDestroyedCommunicators") == 1;
  }));
  return IntsIn(sum);
}

TEST_F(NcclLargeGroupTest, SumsSendsAndCloses) {
  EXPECT_THAT(RunRanks(NcclRanks(kLargeGroup), SumSendAndClose),
              Each(IsOkAndHolds(ElementsAre(36))));
}

// Returns the status of an allreduce in which the spare has an element more.
absl::Status DisagreeOnTheSpare(const Rank& rank) {
  const Player player(rank, kNcclBackendIndex);
  const Tensor tensor = player.Counting(rank.index() == kSpareRank ? 3 : 2, 0);
  absl::Status status = player.group.AllReduce(tensor).Wait();
  EXPECT_THAT(c10d::RanksAtFault(status), ElementsAre(kSpareRank));
  return status;
}

TEST_F(NcclLargeGroupTest, ADisagreementIsExplainedOnEveryRank) {
  EXPECT_THAT(RunRanks(NcclRanks(kLargeGroup), DisagreeOnTheSpare),
              Each(FailsWith(StatusCode::kFailedPrecondition,
                             "disagree on the element count: .*3 on rank 4")));
}

// Rank 0 alone issues a barrier, and returns its status. The far rank closes or
// waits to be killed. The others are idle, so only their connectors' threads
// can pass the news on.
absl::Status LeaveFarFromRankZero(const Rank& rank, bool closes) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, JoinAndConnect(rank));
  rank.Open(absl::StrCat("idle ", rank.index()));
  if (rank.index() == kFarRank) {
    for (int peer = 0; peer < rank.size(); ++peer) {
      TANDEM_RETURN_IF_ERROR(rank.Await(absl::StrCat("idle ", peer)));
    }
    rank.Open("all are idle");
    if (closes) TANDEM_RETURN_IF_ERROR(group.Close());
  }
  if (rank.index() != 0) return rank.Await("never");
  return group.Barrier().Wait();
}

TEST_F(NcclLargeGroupTest, ADistantDeathIsNamed) {
  Ranks ranks(NcclRanks(kLargeGroup), LeaveFarFromRankZero, /*closes=*/false);
  ASSERT_OK(ranks.Await("all are idle"));
  ranks.Kill(kFarRank);
  EXPECT_THAT(ranks.outcome(0),
              FailsWith(StatusCode::kUnavailable, "rank 8 .*died"));
}

TEST_F(NcclLargeGroupTest, ADistantRankThatClosesTooSoonIsNamed) {
  Ranks ranks(NcclRanks(kLargeGroup), LeaveFarFromRankZero, /*closes=*/true);
  EXPECT_THAT(ranks.outcome(0),
              FailsWith(StatusCode::kUnavailable, "rank 8 .*closed"));
}

}  // namespace
}  // namespace tandem::test
