// Ranks that differ, die, stop or abort, and the survivors' new group.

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

auto Blames(StatusCode code, const std::string& pattern,
            const std::vector<int>& ranks) {
  return AllOf(FailsWith(code, pattern), ResultOf(c10d::RanksAtFault, ranks));
}

void AwaitAll(const RankProcesses& ranks, const std::string& latch, int count) {
  for (int rank = 0; rank < count; ++rank) {
    ASSERT_OK(ranks.Await(latch + std::to_string(rank)));
  }
}

// Rank 1 differs from the others in `field`. Returns the outcomes of that call
// and of the next.
absl::StatusOr<std::vector<absl::Status>> Differ(const Player& player,
                                                 const std::string& field) {
  const ProcessGroup& group = player.group;
  const bool odd = player.index() == 1;
  const auto differs = [&](const char* name) { return odd && field == name; };
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor tensor,
      Tensor::Zeros({differs("count") ? 3 : 30'000},
                    differs("type") ? DType::kFloat32 : DType::kInt32,
                    player.allocator));
  if (differs("refusal")) group.Broadcast(tensor, 99);
  Future<> future;
  if (field == "parts") {
    future =
        group.AllGather(player.Counting(player.index() == 2 ? 2 : 1, 0),
                        player.Counting(4, 0), {odd ? 2 : 1, 1, odd ? 1 : 2});
  } else if (field == "pairs") {
    future = group.AllToAll(player.Counting(3, 0), player.Counting(3, 0),
                            {1, 1, 1}, {odd ? 2 : 1, 1, odd ? 0 : 1});
  } else if (field == "root" || differs("collective")) {
    future = group.Broadcast(tensor, odd ? 1 : 0);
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
    const auto blamed =
        field == "pairs" ? std::vector{0, 1, 2} : std::vector{1};
    EXPECT_THAT(Play<Differ>(3, field),
                Each(IsOkAndHolds(Each(
                    Blames(StatusCode::kFailedPrecondition, message, blamed)))))
        << field;
  }
}

// Rank 0 issues one collective and no more. Rank 2 only chains, so its helper
// must notice.
absl::StatusOr<std::vector<absl::Status>> QueueWorkWithoutRankZero(
    const Player& player, absl::Duration timeout) {
  const ProcessGroup group = player.NewGroup("work", timeout);
  const Tensor tensor = player.Counting(kLarge, 0);
  TANDEM_RETURN_IF_ERROR(
      player.group.AllReduce(tensor).Wait());  // So that all start together.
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

// Rank 0 waits for rank 1, which waits for rank 2, and its deadline comes
// first.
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

absl::Status ReduceUntilItFails(const Player& player,
                                const ProcessGroup& group) {
  const Tensor tensor = player.Counting(kLarge, 0);
  TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor, ReduceOp::kMax).Wait());
  player.Open("ready " + std::to_string(player.index()));
  while (true) {
    TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor, ReduceOp::kMax).Wait());
  }
}

// The old ranks of the new group's members, by its own count and by a
// collective.
absl::StatusOr<std::vector<int>> RegroupAndCount(const Player& player,
                                                 const ProcessGroup& failed) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, failed.Regroup());
  const Tensor all = player.Counting(group.size(), 0);
  TANDEM_RETURN_IF_ERROR(
      group.AllGather(player.Ints({player.index()}), all).Wait());
  EXPECT_THAT(IntsIn(all), ::testing::ElementsAreArray(group.parent_ranks()));
  return IntsIn(all);
}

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

// Ranks 0 and 1 have work blocked in two groups, since rank 2 issues none.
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
