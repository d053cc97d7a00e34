// Tests groups that are too large for every rank to be a neighbour of every
// other. Of 18 ranks, rank 0 has the neighbours 1 to 5 and 9. So rank 17, to
// which things happen here, is not one of them.

#include <string>
#include <tuple>
#include <vector>

#include "tandem/tests/harness/hosts/simulated_hosts.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::ResultOf;

constexpr int kSize = 18;
constexpr int kDistant = 17;

// The parameter is the backend's name.
class DistantRanksTest : public ::testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(, DistantRanksTest,
                         ::testing::Values("tcp", "hybrid", "ucx"),
                         [](const auto& test) { return test.param; });

// On hybrid, there are four hosts of four ranks and one of two.
absl::StatusOr<ProcessGroup> JoinOn(const Rank& rank,
                                    const std::string& backend,
                                    absl::Duration timeout = kPatience) {
  return rank.Join({.timeout = timeout,
                    .backend = backend == "hybrid"
                                   ? HybridOnSimulatedHosts(
                                         [](int each) { return each / 4; })
                                   : c10d::BackendByName(backend).value(),
                    .creation_timeout = kPatience});
}

auto BlamesDistant(StatusCode code, const std::string& pattern) {
  return AllOf(FailsWith(code, pattern),
               ResultOf(c10d::RanksAtFault, ElementsAre(kDistant)));
}

absl::Status ReduceWithOneOutlier(const Rank& rank,
                                  const std::string& backend) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, JoinOn(rank, backend));
  std::vector<int> values(rank.index() == kDistant ? 3 : 30'000);
  return group.AllReduce(Tensor::Borrow(absl::MakeSpan(values))).Wait();
}

TEST_P(DistantRanksTest, AMismatchIsNamedOnEveryRank) {
  EXPECT_THAT(
      RunRanks(kSize, ReduceWithOneOutlier, GetParam()),
      Each(BlamesDistant(StatusCode::kFailedPrecondition,
                         "element count: 30000 on ranks 0-16; 3 on rank 17")));
}

// Has all ranks but the distant one wait in a barrier. Rank 0 issues it last,
// and alone has a short timeout.
absl::Status WaitForTheDistantRank(const Rank& rank,
                                   const std::string& backend) {
  const int index = rank.index();
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      JoinOn(rank, backend, index == 0 ? absl::Milliseconds(100) : kPatience));
  const Future<> barrier =
      index == 0 || index == kDistant ? Future<>() : group.Barrier();
  rank.Open("ready " + std::to_string(index));
  TANDEM_RETURN_IF_ERROR(rank.Await(index == kDistant ? "never" : "go"));
  return (index == 0 ? group.Barrier() : barrier).Wait();
}

TEST_P(DistantRanksTest, AStragglerIsNamedByARankThatHasNoLinkToIt) {
  for (const bool is_stopped : {false, true}) {
    Ranks ranks(kSize, WaitForTheDistantRank, GetParam());
    for (int rank = 0; rank < kSize; ++rank) {
      ASSERT_OK(ranks.Await("ready " + std::to_string(rank)));
    }
    if (is_stopped) ranks.Stop(kDistant);
    ranks.Open("go");
    for (int rank = 0; rank < kDistant; ++rank) {
      EXPECT_THAT(ranks.outcome(rank),
                  BlamesDistant(StatusCode::kDeadlineExceeded,
                                is_stopped ? "rank 17 .* is stopped"
                                           : "rank 17 .* did not arrive"));
    }
  }
}

// Has all ranks close but rank 0 and the distant one, which leaves those two
// with no neighbour. The distant rank then sends rank 0 a message, and closes
// if it `closes`. Rank 0 receives twice, from any rank, and returns the second
// status.
absl::Status OutliveAllNeighbours(const Rank& rank, const std::string& backend,
                                  bool closes) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, JoinOn(rank, backend));
  if (rank.index() != 0 && rank.index() != kDistant) return group.Close();
  int value = rank.index();
  const Tensor tensor = Tensor::Borrow(absl::MakeSpan(&value, 1));
  TANDEM_RETURN_IF_ERROR(rank.Await("the others have exited"));
  if (rank.index() == kDistant) {
    TANDEM_RETURN_IF_ERROR(group.Send(tensor, 0).Wait());
    TANDEM_RETURN_IF_ERROR(rank.Await("received"));
    return closes ? group.Close() : rank.Await("never");
  }
  int sender = 0;
  TANDEM_RETURN_IF_ERROR(group.RecvFromAny(tensor, &sender).Wait());
  EXPECT_EQ(std::tuple(sender, value), std::tuple(kDistant, kDistant));
  const Future<> second = group.RecvFromAny(tensor, &sender);
  rank.Open("received");
  return second.Wait();
}

TEST_P(DistantRanksTest, TwoRanksWithNoNeighboursLeftStillTalkAndNoticeAnEnd) {
  for (const bool closes : {true, false}) {
    Ranks ranks(kSize, OutliveAllNeighbours, GetParam(), closes);
    for (int rank = 1; rank < kDistant; ++rank) ASSERT_OK(ranks.outcome(rank));
    ranks.Open("the others have exited");
    ASSERT_OK(ranks.Await("received"));
    if (!closes) ranks.Kill(kDistant);
    EXPECT_THAT(ranks.outcome(0), BlamesDistant(StatusCode::kUnavailable,
                                                closes ? "rank 17 .* has closed"
                                                       : "rank 17 .* died"));
  }
}

// Has rank 0 receive from the distant rank, which has closed and exited by
// then.
absl::Status ReceiveFromARankThatIsGone(const Rank& rank,
                                        const std::string& backend) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, JoinOn(rank, backend));
  if (rank.index() != 0) return group.Close();
  TANDEM_RETURN_IF_ERROR(rank.Await("gone"));
  int value = 0;
  return group.Recv(Tensor::Borrow(absl::MakeSpan(&value, 1)), kDistant).Wait();
}

TEST_P(DistantRanksTest, ARankThatClosedBeforeAnyContactIsNamed) {
  Ranks ranks(kSize, ReceiveFromARankThatIsGone, GetParam());
  ASSERT_OK(ranks.outcome(kDistant));
  ranks.Open("gone");
  EXPECT_THAT(ranks.outcome(0),
              BlamesDistant(StatusCode::kUnavailable, "rank 17 .* has closed"));
}

}  // namespace
}  // namespace tandem::test
