// Conformance cases for how operations behave, apart from their results:
// futures complete whether or not anyone waits, streams are ordered without
// blocking the host, and groups and subgroups are independent of each other.

#include <atomic>
#include <thread>
#include <tuple>

#include "tandem/tests/conformance/reference.h"
#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::OpKind;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

// What a rank does with a future instead of waiting for it: poll IsReady, chain
// a callback with Then, or nothing at all.
enum class FutureUse { kPoll, kChain, kIgnore };

// Issues every operation that the backend supports, one at a time, on two
// ranks. Rank 1 waits for each of its futures. Rank 0 never calls Wait, and
// treats each future as `use` says, so its operations must progress without a
// waiter. Returns the first error, or the status of closing the group.
absl::Status NeverWait(const Player& player, FutureUse use) {
  const ProcessGroup& group = player.group;
  std::vector<std::function<Future<>()>> operations;
  for (Scenario scenario : Scenario::AllForms(2)) {
    scenario.count = 100'000;
    if (player.backend.lacks({scenario.kind})) continue;
    operations.emplace_back([&, scenario] {
      const auto zeros_for = [&](const std::string& bytes) {
        return Tensor::Zeros({std::ssize(bytes) / 4}, DType::kInt32,
                             player.allocator)
            .value();
      };
      return scenario.Issue(group, zeros_for(scenario.Input(group.rank())),
                            zeros_for(scenario.Expected(group.rank())));
    });
  }
  if (!player.backend.lacks({OpKind::kBarrier})) {
    operations.emplace_back([&] { return group.Barrier(); });
  }
  for (int sender = 0; sender < 2 && !player.backend.lacks({OpKind::kSend});
       ++sender) {
    operations.emplace_back([&, sender] {
      const Tensor tensor = player.Counting(kLarge, 0);
      return group.rank() == sender ? group.Send(tensor, 1 - sender)
                                    : group.Recv(tensor, sender);
    });
  }
  for (size_t i = 0; i < operations.size(); ++i) {
    const std::string latch = "ended " + std::to_string(i);
    const Future<> future = operations[i]();
    if (group.rank() == 1) {
      TANDEM_RETURN_IF_ERROR(future.Wait());
      if (use == FutureUse::kIgnore) player.Open(latch);
    } else if (use == FutureUse::kPoll) {
      while (!future.IsReady()) std::this_thread::yield();
    } else {
      // The callback opens the latch, or with kIgnore rank 1 does.
      if (use == FutureUse::kChain) {
        future.Then([&player, latch] { player.Open(latch); });
      }
      TANDEM_RETURN_IF_ERROR(player.Await(latch));
    }
  }
  return group.Close();
}

TEST_P(BackendTest, EveryOperationCompletesIfPolledChainedOrIgnored) {
  for (const FutureUse use :
       {FutureUse::kPoll, FutureUse::kChain, FutureUse::kIgnore}) {
    EXPECT_THAT(Play<NeverWait>(2, use), Each(IsOk()));
  }
}

// Issues a barrier or an allreduce, as `kind` says, on three ranks. Rank 2
// holds back until rank 0 has let a timed wait expire; then all wait again.
// Returns whether rank 0's operation ended before rank 2 had issued its own.
absl::StatusOr<bool> GiveUpOnAWait(const Player& player, OpKind kind) {
  if (player.index() == 2) TANDEM_RETURN_IF_ERROR(player.Await("gave up"));
  const Future<> future = kind == OpKind::kBarrier
                              ? player.group.Barrier()
                              : player.group.AllReduce(player.Ints({1}));
  const bool ended_early =
      player.index() == 0 && !future.HasFailed() && future.WaitFor(kMoment);
  if (player.index() == 0) player.Open("gave up");
  TANDEM_RETURN_IF_ERROR(future.Wait());
  return ended_early;
}

TEST_P(BackendTest, GivingUpOnAWaitHarmsNothing) {
  EXPECT_THAT(Play<GiveUpOnAWait>(3, OpKind::kAllReduce),
              Each(IsOkAndHolds(false)));
}

TEST_P(BackendTest, BarrierWaitsForAllOrSaysThatItCannot) {
  const auto outcomes = Play<GiveUpOnAWait>(3, OpKind::kBarrier);
  if (backend_.lacks({OpKind::kBarrier})) {
    EXPECT_THAT(outcomes, Each(FailsWith(StatusCode::kUnimplemented,
                                         "Barrier on the .* backend")));
  } else {
    EXPECT_THAT(outcomes, Each(IsOkAndHolds(false)));
  }
}

// Queues a write of the input and two allreduces on a stalled stream, and a
// copy of the result on a second stream that waits for them. The stall ends
// only after both ranks have queued everything, so a call that blocked the host
// would deadlock. Returns whether the copy finished during the stall, and the
// values that it copied.
//
// A host backend can queue the result of a GPU's tensor only once it has it, so
// there WaitOn must block. In that case it comes after the stall.
absl::StatusOr<std::tuple<bool, std::vector<int>>> ChainThroughStreams(
    const Player& player) {
  TANDEM_ASSIGN_OR_RETURN(const Stream producer, player.device.NewStream());
  TANDEM_ASSIGN_OR_RETURN(const Stream consumer, player.device.NewStream());
  const Tensor values = player.Counting(3, 10 * player.index());
  const Tensor tensor = player.Ints({0, 0, 0});
  const Tensor copy = player.Ints({0, 0, 0});
  // Warm up: a first call may allocate, which may wait for the whole device.
  TANDEM_RETURN_IF_ERROR(player.group.AllReduce(tensor).Wait());

  Promise<> stall;
  stall.future().WaitOn(producer);
  tensor.CopyFrom(values, producer);
  player.group.AllReduce(tensor, ReduceOp::kSum, producer);
  const Future<> summed =
      player.group.AllReduce(tensor, ReduceOp::kSum, producer);
  const auto copy_result = [&] {
    summed.WaitOn(consumer);
    return copy.CopyFrom(tensor, consumer);
  };
  const bool is_staged = !player.device.has_host_memory() &&
                         player.group.allocator().device().has_host_memory();
  Future<> copied = is_staged ? summed : copy_result();
  player.Open("queued " + std::to_string(player.index()));
  TANDEM_RETURN_IF_ERROR(
      player.Await("queued " + std::to_string(1 - player.index())));
  const bool early = copied.WaitFor(kMoment);
  stall.Set();
  if (is_staged) copied = copy_result();
  TANDEM_RETURN_IF_ERROR(copied.Wait());
  return std::tuple(early, IntsIn(copy));
}

TEST_P(BackendTest, AStreamWaitsForACollectiveAndTheHostDoesNot) {
  if (backend_.device().is_cpu()) GTEST_SKIP() << "the CPU has no streams";
  EXPECT_THAT(Play<ChainThroughStreams>(2),
              Each(IsOkAndHolds(FieldsAre(false, ElementsAre(20, 24, 28)))));
}

// Runs three threads, each of which creates a group of its own and does 50
// allreduces of a value that identifies the thread. Returns each thread's
// total, which would be wrong if data crossed between the groups.
absl::StatusOr<std::vector<int>> UseAGroupOnEachThread(const Player& player) {
  std::vector<int> totals(3);
  const auto use = [&](int id) {
    const ProcessGroup group = player.NewGroup(std::to_string(id));
    for (int i = 0; i < 50; ++i) {
      const Tensor tensor = player.Ints({id + player.index()});
      if (group.AllReduce(tensor).Wait().ok()) totals[id] += IntsIn(tensor)[0];
    }
  };
  {
    std::vector<std::jthread> threads(3);
    for (int id = 0; id < 3; ++id) threads[id] = std::jthread(use, id);
  }
  return totals;
}

TEST_P(BackendTest, GroupsOnSeveralThreadsDoNotCrossTalk) {
  if (backend_.has_one_order) GTEST_SKIP() << "its groups need one order";
  EXPECT_THAT(Play<UseAGroupOnEachThread>(2),
              Each(IsOkAndHolds(ElementsAre(50, 150, 250))));
}

// Gathers each member's rank in the whole job over `group`, and returns them in
// the group's order. Returns an empty list if this rank is not a member.
std::vector<int> GatherJobRanks(const Player& player,
                                const std::optional<ProcessGroup>& group) {
  if (!group) return {};
  const Tensor all = player.Counting(group->size(), 0);
  EXPECT_OK(group->AllGather(player.Ints({player.index()}), all).Wait());
  return IntsIn(all);
}

// Creates three subgroups on three ranks: the pair {2, 0}, for which rank 1
// makes no call; all ranks; and a split of the latter that leaves out rank 0
// and reverses the order. Each rank then closes its groups in a different
// order. Returns the members of each subgroup, as GatherJobRanks gives them.
absl::StatusOr<std::vector<std::vector<int>>> MakeSubgroups(
    const Player& player) {
  const int rank = player.index();
  std::optional<ProcessGroup> pair;
  if (rank != 1) {
    TANDEM_ASSIGN_OR_RETURN(pair, player.group.Subgroup({2, 0}));
  }
  TANDEM_ASSIGN_OR_RETURN(const std::optional<ProcessGroup> all,
                          player.group.Subgroup({0, 1, 2}));
  TANDEM_ASSIGN_OR_RETURN(
      const std::optional<ProcessGroup> split,
      all.value().Split(rank == 0 ? std::nullopt : std::optional(5), -rank));
  std::vector members = {GatherJobRanks(player, pair),
                         GatherJobRanks(player, all),
                         GatherJobRanks(player, split)};
  std::vector<std::optional<ProcessGroup>> groups = {player.group, pair, all,
                                                     split};
  std::ranges::rotate(groups, groups.begin() + rank);
  for (const std::optional<ProcessGroup>& group : groups) {
    if (group) TANDEM_RETURN_IF_ERROR(group->Close());
  }
  return members;
}

TEST_P(BackendTest, SubgroupsNeedOnlyTheirMembersAndCloseInAnyOrder) {
  using MemberLists = std::vector<std::vector<int>>;
  EXPECT_THAT(
      Play<MakeSubgroups>(3),
      ElementsAre(IsOkAndHolds(MemberLists{{2, 0}, {0, 1, 2}, {}}),
                  IsOkAndHolds(MemberLists{{}, {0, 1, 2}, {2, 1}}),
                  IsOkAndHolds(MemberLists{{2, 0}, {0, 1, 2}, {2, 1}})));
}

}  // namespace
}  // namespace tandem::test
