// Cases that capture a group's operations in a CUDA graph.

#include "tandem/c10d/c10d.h"
#include "tandem/tests/conformance/backends/gpu_backends.h"
#include "tandem/tests/conformance/suite.h"
#include "tandem/tests/devices/cuda/driver_calls.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;

// A BackendTest for the backends that can capture.
class CaptureTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, CaptureTest, ::testing::Values(kNcclBackendIndex),
                         [](const auto&) { return "Nccl"; });

// Captures a copy, an allreduce, and an allgather on a second stream, none of
// which the group has run before. Replays them three times, with an ordinary
// operation after each. Returns what each replay gathered.
absl::StatusOr<std::vector<std::vector<int>>> ReplayCollectives(
    const Player& player) {
  const CurrentGpu current;
  TANDEM_ASSIGN_OR_RETURN(const Stream stream, player.device.NewStream());
  TANDEM_ASSIGN_OR_RETURN(const Stream branch, player.device.NewStream());
  const Tensor input = player.Ints({0});
  const Tensor sum = player.Ints({0});
  const Tensor sums = player.Ints({-1, -1});
  std::vector<std::vector<int>> gathered;
  Future<> captured;
  const Graph graph(stream, [&] {
    sum.CopyFrom(input, stream);
    player.group.AllReduce(sum, ReduceOp::kSum, stream).WaitOn(branch);
    captured = player.group.AllGather(sum, sums, branch);
    captured.WaitOn(stream);
  });
  TANDEM_RETURN_IF_ERROR(captured.Wait());
  gathered.push_back(IntsIn(sums));  // Capturing runs nothing.
  for (const int value : {1, 10, 100}) {
    input.CopyFrom(player.Ints({value * (1 + player.index())}), stream);
    graph.Launch();
    TANDEM_RETURN_IF_ERROR(player.group.Barrier(stream).Wait());
    gathered.push_back(IntsIn(sums));
  }
  return gathered;
}

TEST_P(CaptureTest, ReplaysRunTheCollectives) {
  EXPECT_THAT(Play<ReplayCollectives>(2),
              Each(IsOkAndHolds(
                  ElementsAre(ElementsAre(-1, -1), ElementsAre(3, 3),
                              ElementsAre(30, 30), ElementsAre(300, 300)))));
}

// Captures allreduces of different sizes, and returns the error that the call
// itself gave.
absl::Status CaptureAMismatch(const Player& player) {
  const CurrentGpu current;
  TANDEM_ASSIGN_OR_RETURN(const Stream stream, player.device.NewStream());
  const Tensor tensor = player.Counting(1 + player.index(), 0);
  Future<> captured;
  const Graph graph(stream, [&] {
    captured = player.group.AllReduce(tensor, ReduceOp::kSum, stream);
    EXPECT_TRUE(captured.HasFailed());
  });
  return captured.Wait();
}

TEST_P(CaptureTest, RanksThatDifferAreToldAtTheCapture) {
  EXPECT_THAT(Play<CaptureAMismatch>(2),
              Each(FailsWith(StatusCode::kFailedPrecondition,
                             "1 on rank 0; 2 on rank 1")));
}

// Tries to capture an allreduce of a strided tensor, and an average of
// integers. Returns their statuses, and that of an ordinary barrier.
absl::StatusOr<std::vector<absl::Status>> CaptureWhatNeedsABuffer(
    const Player& player) {
  const CurrentGpu current;
  TANDEM_ASSIGN_OR_RETURN(const Stream stream, player.device.NewStream());
  const Tensor tensor = player.Counting(4, 0);
  const Tensor strided = *tensor.Reshape({2, 2})->Transpose(0, 1);
  std::vector<absl::Status> statuses;
  const Graph graph(stream, [&] {
    statuses = {
        player.group.AllReduce(strided, ReduceOp::kSum, stream).Wait(),
        player.group.AllReduce(tensor, ReduceOp::kAverage, stream).Wait()};
  });
  statuses.push_back(player.group.Barrier().Wait());
  return statuses;
}

TEST_P(BackendTest, WhatCannotBeCapturedIsRefusedAndSparesTheGroup) {
  const auto is_refused =
      FailsWith(StatusCode::kUnimplemented, "cannot be captured");
  EXPECT_THAT(Play<CaptureWhatNeedsABuffer>(2),
              Each(IsOkAndHolds(ElementsAre(is_refused, is_refused, IsOk()))));
}

// Rank 0 replays a barrier that rank 1 does not: it `closes` the group, or else
// waits to be killed. Once its stream has got past the replay, rank 0 returns
// the status of an ordinary barrier, or with `checks_by_closing`, of Close.
absl::Status ReplayAlone(const Player& player, bool closes,
                         bool checks_by_closing) {
  const CurrentGpu current;
  const c10d::ProcessGroup group =
      player.NewGroup("graph", closes ? absl::Seconds(2) : kPatience);
  TANDEM_ASSIGN_OR_RETURN(const Stream stream, player.device.NewStream());
  {
    const Graph graph(stream, [&] { group.Barrier(stream); });
    if (player.index() == 0) graph.Launch();
  }
  if (player.index() == 1) {
    if (closes) TANDEM_RETURN_IF_ERROR(group.Close());
    return player.Await("never");
  }
  player.Open("replaying");
  TANDEM_RETURN_IF_ERROR(stream.Synchronize());
  player.group.Abort("done");
  return checks_by_closing ? group.Close() : group.Barrier().Wait();
}

TEST_P(CaptureTest, ADeathEndsAReplayAndIsNamed) {
  for (const bool by_closing : {false, true}) {
    auto ranks = Start<ReplayAlone>(2, /*closes=*/false, by_closing);
    ASSERT_OK(ranks.Await("replaying"));
    ranks.Kill(1);
    EXPECT_THAT(
        ranks.outcome(0),
        FailsWith(by_closing ? StatusCode::kAborted : StatusCode::kUnavailable,
                  "rank 1 .*died"));
  }
}

TEST_P(CaptureTest, AReplayThatNeedsAClosedPeerEndsAtTheTimeout) {
  auto ranks =
      Start<ReplayAlone>(2, /*closes=*/true, /*checks_by_closing=*/false);
  EXPECT_THAT(ranks.outcome(0),
              FailsWith(StatusCode::kUnavailable, "rank 1 .*closed"));
}

}  // namespace
}  // namespace tandem::test
