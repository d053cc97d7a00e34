// Cases in which a driver or NCCL blocks. A free, a first launch or a mapping
// may wait for the whole GPU and block every other thread's calls meanwhile,
// and NCCL waits for its peers when it connects and when it is torn down. None
// of that may hang a group, or hide the cause of its failure.

#include <algorithm>
#include <atomic>
#include <random>
#include <ranges>
#include <semaphore>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tandem/c10d/c10d.h"
#include "tandem/tests/conformance/backends/gpu_backends.h"
#include "tandem/tests/conformance/suite.h"
#include "tandem/tests/devices/cuda/driver_calls.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;

// Rank 0 makes a stream wait for an allreduce, while another of its threads
// frees memory. Rank 1 issues the allreduce only after that. Returns the sum as
// the waiting stream saw it.
absl::StatusOr<std::vector<int>> WaitOnBesideAFree(const Player& player) {
  TANDEM_ASSIGN_OR_RETURN(const Stream consumer, player.device.NewStream());
  const Tensor tensor = player.Ints({1 + player.index()});
  const Tensor copy = player.Ints({0});
  const DriverMemory memory;
  TANDEM_RETURN_IF_ERROR(player.group.Barrier().Wait());
  if (player.index() == 1) {
    TANDEM_RETURN_IF_ERROR(player.Await("freeing"));
    absl::SleepFor(kMoment);  // Lets the free block, if it is going to.
  }
  const Future<> summed = player.group.AllReduce(tensor);
  const std::jthread other([&] {
    absl::SleepFor(kMoment);  // Lets a wrong WaitOn queue its wait first.
    player.Open("freeing");
    memory.Free();
  });
  summed.WaitOn(consumer);
  TANDEM_RETURN_IF_ERROR(copy.CopyFrom(tensor, consumer).Wait());
  TANDEM_RETURN_IF_ERROR(summed.Wait());
  return IntsIn(copy);
}

TEST_P(BackendTest, AFreeOnAnotherThreadCannotDeadlockAWaitingStream) {
  EXPECT_THAT(Play<WaitOnBesideAFree>(2), Each(IsOkAndHolds(ElementsAre(3))));
}

// Makes one call, chosen at random, that may wait for the whole GPU.
void DisturbTheDriver(const Player& player, std::mt19937& random) {
  const CurrentGpu current;
  const int choice = static_cast<int>(random() % 4);
  if (choice == 0) return DriverMemory().Free();
  if (choice == 1) {
    return LaunchKernel(NewEmptyKernel(), player.device.NewStream().value());
  }
  const auto memory = allocator::CachingAllocator::Create(
      player.device,
      {.memory = choice == 2 ? MemoryKind::kDefault : MemoryKind::kPinned});
  EXPECT_OK(memory.value().Allocate(4096));
  memory.value().Trim();
}

// Runs four threads. Two issue allreduces of random sizes, each on a group of
// its own, and make a stream wait for them in one of three ways. The other two
// disturb the driver, differently on each rank. The first two take turns to
// issue, in an order that all ranks share, as NCCL requires. Returns how many
// sums were right.
absl::StatusOr<int> MixCallsOfSeveralThreads(const Player& player, int seed,
                                             int steps) {
  const std::vector groups = {player.group, player.NewGroup("second")};
  std::atomic<int> turn = 0;
  std::atomic<int> right_sums = 0;
  std::counting_semaphore<> disturbances(0);

  const auto reduce = [&](size_t own) {
    const Stream consumer = player.device.NewStream().value();
    std::mt19937 random(seed);
    std::vector<std::pair<Tensor, int>> results;
    std::vector<Future<>> futures;
    for (int step = 0; step < steps; ++step) {
      const size_t group = random() % groups.size();
      const int count = 1 << (random() % 16);
      const size_t way = random() % 3;
      if (group != own) continue;
      const Tensor tensor = player.Ints(std::vector(count, step));
      const Tensor copy = player.Ints(std::vector(count, -1));
      for (int seen = 0; (seen = turn.load()) != step;) turn.wait(seen);
      disturbances.release(2);
      const Future<> summed = groups[own].AllReduce(tensor);
      ++turn;
      turn.notify_all();
      (way == 0   ? summed
       : way == 1 ? JoinAll({summed, Future<>()})
                  : summed.Then([&] { return consumer.Record(); }))
          .WaitOn(consumer);
      futures.insert(futures.end(), {summed, copy.CopyFrom(tensor, consumer)});
      results.emplace_back(copy, step * player.size());
    }
    EXPECT_OK(JoinAll(futures).Wait());
    for (const auto& [copy, sum] : results) {
      right_sums += IntsIn(copy) == std::vector(copy.numel(), sum) ? 1 : 0;
    }
  };
  const auto disturb = [&](int thread) {
    std::mt19937 random(1000 * seed + 10 * player.index() + thread);
    for (int step = 0; step < steps; ++step) {
      disturbances.acquire();
      DisturbTheDriver(player, random);
    }
  };
  {
    const std::jthread threads[] = {
        std::jthread(reduce, 0), std::jthread(reduce, 1),
        std::jthread(disturb, 0), std::jthread(disturb, 1)};
  }
  return right_sums.load();
}

// To try other seeds, pass --gtest_shuffle --gtest_repeat=N.
TEST_P(BackendTest, FreesFirstLaunchesAndCollectivesMixWithoutAHang) {
  constexpr int kSteps = 40;
  const int seed = GTEST_FLAG_GET(shuffle)
                       ? testing::UnitTest::GetInstance()->random_seed()
                       : 1;
  EXPECT_THAT(Play<MixCallsOfSeveralThreads>(3, seed, kSteps),
              Each(IsOkAndHolds(kSteps)))
      << "with the seed " << seed;
}

enum class Ending { kPeerDies, kPeerCloses, kNetworkFails, kTimeout, kAbort };

// Rank 0 launches a barrier that rank 1 never issues, and then frees memory,
// which waits for that kernel. Returns the barrier's status.
absl::Status FreeBehindAStuckKernel(const Rank& rank, Ending ending) {
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      JoinAndConnect(
          rank, ending == Ending::kTimeout ? absl::Seconds(2) : 2 * kPatience));
  if (rank.index() == 1) {
    TANDEM_RETURN_IF_ERROR(rank.Await("freeing"));
    if (ending == Ending::kPeerCloses) TANDEM_RETURN_IF_ERROR(group.Close());
    if (ending == Ending::kNetworkFails) {
      CallNcclDouble<void>("TandemDoubleCutConnections");
    }
    return rank.Await("freed");
  }
  const DriverMemory memory;
  const Future<> barrier = group.Barrier();
  barrier.WaitOn(FirstGpu().default_stream());
  const std::jthread other([&] {
    absl::SleepFor(kMoment);  // Lets the free block the group's own thread.
    rank.Open("freeing");
    if (ending == Ending::kAbort) group.Abort("the user said so");
  });
  memory.Free();
  absl::Status status = barrier.Wait();
  rank.Open("freed");
  return status;
}

TEST(NcclTest, ADeathIsNamedWhileTheDriverIsBlocked) {
  Ranks ranks(NcclRanks(2), FreeBehindAStuckKernel, Ending::kPeerDies);
  ASSERT_OK(ranks.Await("freeing"));
  ranks.Kill(1);
  EXPECT_THAT(ranks.outcome(0),
              FailsWith(StatusCode::kUnavailable, "rank 1 .*died"));
}

TEST(NcclTest, APeerThatHasClosedIsNamedWhileTheDriverIsBlocked) {
  EXPECT_THAT(
      RunRanks(NcclRanks(2), FreeBehindAStuckKernel, Ending::kPeerCloses)[0],
      FailsWith(StatusCode::kUnavailable, "rank 1 .*closed"));
}

TEST(NcclTest, NcclsErrorIsReportedWhileTheDriverIsBlocked) {
  if (!IsOnTheDouble()) GTEST_SKIP() << "needs the double";
  EXPECT_THAT(
      RunRanks(NcclRanks(2), FreeBehindAStuckKernel, Ending::kNetworkFails)[0],
      FailsWith(StatusCode::kUnavailable, "NCCL failed with remote process"));
}

TEST(NcclTest, AStragglerIsNamedWhileTheDriverIsBlocked) {
  EXPECT_THAT(
      RunRanks(NcclRanks(2), FreeBehindAStuckKernel, Ending::kTimeout)[0],
      FailsWith(StatusCode::kDeadlineExceeded, "rank 1 .* did not arrive"));
}

TEST(NcclTest, AnAbortWorksWhileTheDriverIsBlocked) {
  EXPECT_THAT(RunRanks(NcclRanks(2), FreeBehindAStuckKernel, Ending::kAbort)[0],
              FailsWith(StatusCode::kCancelled, "the user said so"));
}

// Rank 0 launches barriers and frees memory behind them. Rank 1 issues each
// well within the timeout, but takes longer than that for them all.
absl::Status FreeBehindSlowBarriers(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          JoinAndConnect(rank, absl::Seconds(2)));
  const DriverMemory memory;
  std::vector<Future<>> barriers;
  for (int i = 0; i < 12; ++i) {
    if (rank.index() == 1) absl::SleepFor(absl::Milliseconds(300));
    barriers.push_back(group.Barrier());
    barriers.back().WaitOn(FirstGpu().default_stream());
  }
  memory.Free();
  return JoinAll(barriers).Wait();
}

TEST(NcclTest, TheTimeoutIsForEachOperationWhileTheDriverIsBlocked) {
  EXPECT_THAT(RunRanks(NcclRanks(2), FreeBehindSlowBarriers), Each(IsOk()));
}

// Rank 0 aborts with a barrier's kernel running. The last rank's kernel starts
// only once the news has reached it, and finishes before its group can look at
// the peers, since a free blocks that. Returns the barrier's status.
absl::Status FinishAgainstAnAbortedKernel(const Rank& rank) {
  const c10d::Backend* backend = nullptr;
  const auto factory = [&](c10d::BackendContext& context) {
    auto created = NcclOnOneGpu(rank)(context);
    if (created.ok()) backend = created->get();
    return created;
  };
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = factory}));
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  const bool is_last = rank.index() == rank.size() - 1;
  const Stream stream = FirstGpu().default_stream();
  const DriverMemory memory;
  Promise<> stall;
  if (is_last) stall.future().WaitOn(stream);
  const Future<> barrier = group.Barrier(stream);
  barrier.WaitOn(stream);
  rank.Open(absl::StrCat("launched ", rank.index()));
  if (rank.index() == 0) {
    for (int peer = 1; peer < rank.size(); ++peer) {
      TANDEM_RETURN_IF_ERROR(rank.Await(absl::StrCat("launched ", peer)));
    }
    TANDEM_RETURN_IF_ERROR(rank.Await("blocked"));
    group.Abort("the user said so");
  }
  if (!is_last) {
    absl::Status status = barrier.Wait();
    group.Close().IgnoreError();
    return status;
  }
  const std::jthread other([&] {
    EXPECT_TRUE(PollUntil([] {
      return !IsOnTheDouble() || CallDouble<bool>("TandemDoubleDriverIsLocked");
    }));
    // Lets the group's own thread run into the free. If it is late, it sees the
    // failure in the ordinary way, and the outcome is the same.
    absl::SleepFor(2 * kMoment);
    rank.Open("blocked");
    // A neighbour's close follows the failure on the same link.
    EXPECT_TRUE(PollUntil([&] {
      return std::ranges::any_of(
          std::views::iota(0, rank.index()),
          [&](int peer) { return backend->HasLeft(peer); });
    }));
    stall.Set();
  });
  memory.Free();
  return barrier.Wait();
}

// Of nine ranks, the last is no neighbour of rank 0.
TEST(NcclTest, AnOperationThatAPeerHasAbortedNeverSucceeds) {
  for (const int ranks : {2, 9}) {
    EXPECT_THAT(RunRanks(NcclRanks(ranks), FinishAgainstAnAbortedKernel),
                Each(FailsWith(StatusCode::kCancelled, "the user said so")));
  }
}

// Rank 1 breaks NCCL's connections but not Tandem's, and with `dies` ends once
// rank 0 has had NCCL's error. Rank 0 returns the status of a barrier.
absl::Status LoseNcclsConnections(const Rank& rank, bool dies) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, JoinAndConnect(rank));
  if (rank.index() == 0) {
    const Future<> barrier = group.Barrier();
    barrier.WaitOn(FirstGpu().default_stream());
    rank.Open("launched");
    EXPECT_TRUE(PollUntil(
        [] { return CallNcclDouble<bool>("TandemDoubleHasReportedError"); }));
    rank.Open("noticed");
    absl::Status status = barrier.Wait();
    rank.Open("failed");
    return status;
  }
  TANDEM_RETURN_IF_ERROR(rank.Await("launched"));
  CallNcclDouble<void>("TandemDoubleCutConnections");
  if (!dies) return rank.Await("failed");
  TANDEM_RETURN_IF_ERROR(rank.Await("noticed"));
  _exit(0);
}

TEST(NcclTest, ADeathThatNcclNoticesFirstIsStillNamed) {
  if (!IsOnTheDouble()) GTEST_SKIP() << "needs the double";
  EXPECT_THAT(RunRanks(NcclRanks(2), LoseNcclsConnections, true)[0],
              FailsWith(StatusCode::kUnavailable, "rank 1 .*died"));
}

TEST(NcclTest, AnErrorThatOnlyNcclNoticesIsReported) {
  if (!IsOnTheDouble()) GTEST_SKIP() << "needs the double";
  EXPECT_THAT(RunRanks(NcclRanks(2), LoseNcclsConnections, false)[0],
              FailsWith(StatusCode::kUnavailable,
                        "NCCL failed with remote process exited"));
}

// Rank 1 closes the group only after rank 0's Close has returned. Each then
// waits for its communicator to be destroyed, and not aborted.
absl::Status CloseOneAfterTheOther(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = NcclOnOneGpu(rank)}));
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  if (rank.index() == 1) {
    TANDEM_RETURN_IF_ERROR(rank.store()->Wait({"closed"}, absl::Seconds(15)));
  }
  TANDEM_RETURN_IF_ERROR(group.Close());
  TANDEM_RETURN_IF_ERROR(rank.store()->Set("closed", ""));
  while (IsOnTheDouble() &&
         CallNcclDouble<int>("TandemDoubleDestroyedCommunicators") == 0) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  return absl::OkStatus();
}

TEST(NcclTest, CloseDoesNotWaitForAPeersTeardown) {
  EXPECT_THAT(RunRanks(NcclRanks(2), CloseOneAfterTheOther), Each(IsOk()));
}

}  // namespace
}  // namespace tandem::test
