// Conformance cases for failures. When ranks disagree, or one dies, stops or
// aborts, all pending work must end in an error that names the rank at fault,
// and the survivors must be able to form a new group.
//
// A rank that awaits the latch "never" idles until the test kills it.

#include <thread>
#include <tuple>

#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::OpKind;
using c10d::ProcessGroup;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::ResultOf;

// Matches an error with `code` whose message contains `pattern`, and for which
// c10d::RanksAtFault returns exactly `ranks`.
auto Blames(StatusCode code, const std::string& pattern,
            const std::vector<int>& ranks) {
  return AllOf(FailsWith(code, pattern), ResultOf(c10d::RanksAtFault, ranks));
}

// Blocks until each of `count` ranks has opened the latch whose name is `latch`
// followed by its index.
void AwaitAll(const RankProcesses& ranks, const std::string& latch, int count) {
  for (int rank = 0; rank < count; ++rank) {
    ASSERT_OK(ranks.Await(latch + std::to_string(rank)));
  }
}

// Issues a collective on three ranks, in which rank 1 differs from the others
// in what `field` names. Most fields are arguments of the call. The others are:
//   refusal  rank 1 first makes an invalid call, and so is one collective ahead
//   parts    the counts of an uneven allgather differ
//   pairs    rank 1 expects other counts in an all-to-all than its peers send
// Returns the status of that collective, and of a correct one that follows it.
absl::StatusOr<std::vector<absl::Status>> IssueMismatchedCollective(
    const Player& player, const std::string& field) {
  const ProcessGroup& group = player.group;
  const bool is_outlier = player.index() == 1;
  const auto differs = [&](const char* name) {
    return is_outlier && field == name;
  };
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor tensor,
      Tensor::Zeros({differs("count") ? 3 : 30'000},
                    differs("type") ? DType::kFloat32 : DType::kInt32,
                    player.allocator));
  if (differs("refusal")) group.Broadcast(tensor, 99);
  Future<> future;
  if (field == "parts") {
    future = group.AllGather(player.Counting(player.index() == 2 ? 2 : 1, 0),
                             player.Counting(4, 0),
                             {is_outlier ? 2 : 1, 1, is_outlier ? 1 : 2});
  } else if (field == "pairs") {
    future =
        group.AllToAll(player.Counting(3, 0), player.Counting(3, 0), {1, 1, 1},
                       {is_outlier ? 2 : 1, 1, is_outlier ? 0 : 1});
  } else if (field == "root" || differs("collective")) {
    future = group.Broadcast(tensor, is_outlier ? 1 : 0);
  } else {
    future = group.AllReduce(
        tensor, differs("reduction") ? ReduceOp::kMax : ReduceOp::kSum);
  }
  const absl::Status status = future.Wait();
  return std::vector{status, group.AllReduce(tensor).Wait()};
}

TEST_P(BackendTest, RanksThatDifferAreNamedAndNeverPaired) {
  for (const auto& [field, message] :
       std::vector<std::pair<std::string, std::string>>{
           {"count", "element count: 30000 on ranks 0, 2; 3 on rank 1"},
           {"type", "element type: int32 on ranks 0, 2; float32 on rank 1"},
           {"reduction", "reduction: sum on ranks 0, 2; max on rank 1"},
           {"root", "root: 0 on ranks 0, 2; 1 on rank 1"},
           {"collective",
            "collective: AllReduce on ranks 0, 2; Broadcast on rank 1"},
           {"refusal",
            "collective: AllReduce on ranks 0, 2; a refused call on rank 1"},
           {"parts", "digest .* on ranks 0, 2; .* on rank 1"},
           {"pairs", "disagree on the counts"}}) {
    // Counts that do not pair up have no majority, so all ranks are blamed.
    const auto blamed =
        field == "pairs" ? std::vector{0, 1, 2} : std::vector{1};
    EXPECT_THAT(Play<IssueMismatchedCollective>(3, field),
                Each(IsOkAndHolds(Each(
                    Blames(StatusCode::kFailedPrecondition, message, blamed)))))
        << field;
  }
}

// Leaves ranks 1 and 2 with two collectives pending that rank 0 never issues,
// in a group with the given `timeout`. Rank 0 takes part in one broadcast and
// then idles, for the test to kill or stop it. Rank 2 waits on a chained
// future, which does not advance the group, so its helper thread must notice
// the failure. Returns the statuses of the two collectives and of Close.
absl::StatusOr<std::vector<absl::Status>> QueueWorkWithoutRankZero(
    const Player& player, absl::Duration timeout) {
  const ProcessGroup group = player.NewGroup("work", timeout);
  const Tensor tensor = player.Counting(kLarge, 0);
  // The allreduces on the default group are barriers, so that all ranks start
  // together and no slow rank uses up the short timeout.
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(tensor).Wait());
  TANDEM_RETURN_IF_ERROR(group.Broadcast(tensor, 0).Wait());
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(tensor).Wait());
  std::vector<Future<>> futures;
  if (player.index() != 0) {
    futures = {group.AllReduce(tensor), group.Broadcast(tensor, 1)};
  }
  player.Open("ready " + std::to_string(player.index()));
  if (player.index() == 0) return player.Await("never");
  if (player.index() == 2) futures[0] = futures[0].Then([] {});
  std::vector statuses = {futures[0].Wait(), futures[1].Wait(), group.Close()};
  // Rank 0 is lost, so abort the default group instead of closing it cleanly.
  player.group.Abort("done");
  return statuses;
}

TEST_P(BackendTest, AKilledRankFailsAllPendingWorkEvenIfItHostsTheStore) {
  rank_zero_hosts_ = !backend_.needs_the_store;
  auto ranks = Start<QueueWorkWithoutRankZero>(3, kPatience);
  AwaitAll(ranks, "ready ", 3);
  ranks.Kill(0);
  const auto named = Blames(
      StatusCode::kUnavailable,
      "rank 0 \\(pid " + std::to_string(ranks.pid(0)) + " on .*\\) died", {0});
  for (const int survivor : {1, 2}) {
    EXPECT_THAT(ranks.outcome(survivor), IsOkAndHolds(Each(named)));
  }
}

TEST_P(BackendTest, AStoppedRankIsNamedAtTheDeadlineEvenIfItHostsTheStore) {
  rank_zero_hosts_ = !backend_.needs_the_store;
  auto ranks = Start<QueueWorkWithoutRankZero>(3, absl::Seconds(2));
  AwaitAll(ranks, "ready ", 3);
  ranks.Stop(0);
  const auto named =
      Blames(StatusCode::kDeadlineExceeded,
             "after 2s: rank 0 [^;]* last seen in Broadcast #0", {0});
  for (const int survivor : {1, 2}) {
    EXPECT_THAT(ranks.outcome(survivor), IsOkAndHolds(Each(named)));
  }
}

// Makes rank 0 receive from rank 1, and rank 1 from rank 2, which the test
// stops. Rank 0's deadline comes first, and its error must blame rank 2, not
// the healthy rank that it was waiting for. Returns the receive's status.
absl::Status WaitInAChain(const Player& player) {
  const int rank = player.index();
  const ProcessGroup group =
      player.NewGroup("chain", rank == 0 ? absl::Milliseconds(300) : kPatience);
  player.Open("ready " + std::to_string(rank));
  TANDEM_RETURN_IF_ERROR(player.Await(rank == 2 ? "never" : "stopped"));
  absl::Status status = group.Recv(player.Ints({0}), rank + 1).Wait();
  player.group.Abort("done");
  return status;
}

TEST_P(BackendTest, AStoppedRankIsNamedByOneThatWaitsForAnother) {
  if (backend_.lacks({OpKind::kRecv})) GTEST_SKIP() << "the backend lacks Recv";
  auto ranks = Start<WaitInAChain>(3);
  AwaitAll(ranks, "ready ", 3);
  ranks.Stop(2);
  ranks.Open("stopped");
  for (const int survivor : {0, 1}) {
    EXPECT_THAT(ranks.outcome(survivor), Blames(StatusCode::kDeadlineExceeded,
                                                "rank 2 .* is stopped", {2}));
  }
}

// Repeats a large allreduce until one fails, and returns that error. Opens this
// rank's "ready" latch after the first.
absl::Status ReduceUntilItFails(const Player& player,
                                const ProcessGroup& group) {
  const Tensor tensor = player.Counting(kLarge, 0);
  TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor, ReduceOp::kMax).Wait());
  player.Open("ready " + std::to_string(player.index()));
  while (true) {
    TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor, ReduceOp::kMax).Wait());
  }
}

// Forms a new group from the survivors of `failed`, and returns their old ranks
// as an allgather on it reports them. Expects parent_ranks() to agree.
absl::StatusOr<std::vector<int>> RegroupAndCount(const Player& player,
                                                 const ProcessGroup& failed) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, failed.Regroup());
  const Tensor all = player.Counting(group.size(), 0);
  TANDEM_RETURN_IF_ERROR(
      group.AllGather(player.Ints({player.index()}), all).Wait());
  EXPECT_THAT(IntsIn(all), ::testing::ElementsAreArray(group.parent_ranks()));
  return IntsIn(all);
}

// Reduces until the test kills a rank, and then regroups. Returns the failure,
// and the old ranks of the new group's members.
absl::StatusOr<std::tuple<absl::Status, std::vector<int>>> OutliveARank(
    const Player& player) {
  const absl::Status failure = ReduceUntilItFails(player, player.group);
  TANDEM_ASSIGN_OR_RETURN(const std::vector<int> members,
                          RegroupAndCount(player, player.group));
  return std::tuple(failure, members);
}

TEST_P(BackendTest, ARankKilledAmidLargeTransfersIsNamedAndTheRestRegroup) {
  auto ranks = Start<OutliveARank>(3);
  AwaitAll(ranks, "ready ", 3);
  ranks.Kill(1);
  for (const int survivor : {0, 2}) {
    EXPECT_THAT(ranks.outcome(survivor),
                IsOkAndHolds(FieldsAre(
                    Blames(StatusCode::kUnavailable, "rank 1 .* died", {1}),
                    ElementsAre(0, 2))));
  }
}

// Blocks an allreduce of ranks 0 and 1 in each of two groups, since rank 2
// holds back. Rank 1 then aborts both groups at once from two threads, twice
// each; the first reason must win. Rank 2 issues its allreduces only
// afterwards. Returns the error of each group, and the old ranks of the members
// after the second group has regrouped.
absl::StatusOr<std::tuple<std::vector<absl::Status>, std::vector<int>>>
AbortTwiceFromTwoThreads(const Player& player) {
  const std::vector groups = {player.group, player.NewGroup("second")};
  if (player.index() == 2) TANDEM_RETURN_IF_ERROR(player.Await("aborted"));
  const std::vector futures = {groups[0].AllReduce(player.Ints({1})),
                               groups[1].AllReduce(player.Ints({1}))};
  player.Open("issued " + std::to_string(player.index()));
  const auto abort = [&](const ProcessGroup& group) {
    if (player.index() != 1 || !player.Await("issued 0").ok()) return;
    group.Abort("first reason");
    group.Abort("second reason");
  };
  {
    const std::jthread first(abort, groups[0]);
    const std::jthread second(abort, groups[1]);
  }
  if (player.index() != 2) JoinAll(futures).Wait().IgnoreError();
  player.Open("failed " + std::to_string(player.index()));
  if (player.index() == 1 && player.Await("failed 0").ok()) {
    player.Open("aborted");
  }
  // What the others posted before the abort may still let rank 2's call
  // succeed.
  std::vector<absl::Status> statuses;
  for (size_t i = 0; i < 2; ++i) {
    const absl::Status status = futures[i].Wait();
    statuses.push_back(status.ok() && player.index() == 2
                           ? groups[i].AllReduce(player.Ints({1})).Wait()
                           : status);
  }
  TANDEM_ASSIGN_OR_RETURN(const std::vector<int> members,
                          RegroupAndCount(player, groups[1]));
  return std::tuple(statuses, members);
}

TEST_P(BackendTest, AnAbortEndsBlockedWorkEverywhereAndAllRegroup) {
  EXPECT_THAT(Play<AbortTwiceFromTwoThreads>(3),
              Each(IsOkAndHolds(FieldsAre(
                  Each(Blames(StatusCode::kCancelled,
                              "rank 1 .* aborted: first reason", {1})),
                  ElementsAre(0, 1, 2)))));
}

}  // namespace
}  // namespace tandem::test
