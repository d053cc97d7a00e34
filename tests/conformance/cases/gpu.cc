// Cases for the NCCL backend alone: its choice of device, the tensors that it
// accepts, and how its operations are ordered with each other and with streams.
// They run on a real GPU, or on the test doubles of CUDA and NCCL.

#include <cstdlib>

#include "tandem/c10d/c10d.h"
#include "tandem/c10d/nccl/nccl.h"
#include "tandem/core/cuda/cuda.h"
#include "tandem/tests/conformance/backends/gpu_backends.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;

// Joins an NCCL group in which rank r uses the GPU numbered `devices[r]`.
// Returns the error of joining, or else the status of a barrier.
absl::Status JoinOn(const Rank& rank, const std::vector<int>& devices) {
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      rank.Join({.backend = c10d::NcclBackend(devices[rank.index()])}));
  EXPECT_EQ(group.allocator().device().index(), devices[rank.index()]);
  return group.Barrier().Wait();
}

TEST(NcclTest, NoGpuIsOneClearError) {
  RanksOptions options = NcclRanks(2);
  options.environment["CUDA_VISIBLE_DEVICES"] = "";
  // Under Bazel, the library path leads to the double of the driver. Hide it.
  if (std::getenv("TEST_SRCDIR") != nullptr) {
    options.environment["LD_LIBRARY_PATH"] = "";
  }
  EXPECT_THAT(RunRanks(options, JoinOn, {0, 0}),
              Each(FailsWith(StatusCode::kUnavailable,
                             "nccl backend needs a GPU: CUDA cannot be used")));
}

// Has ranks 0 and 1 form an NCCL group, and admit rank 2. Returns the size of
// the last group.
absl::StatusOr<int> GrowOnOneGpu(const Rank& rank) {
  c10d::InitOptions options = {.backend = NcclOnOneGpu(rank),
                               .join = rank.index() == 2};
  if (rank.index() < 2) {
    options.rank = rank.index();
    options.size = 2;
  }
  TANDEM_ASSIGN_OR_RETURN(ProcessGroup group, rank.Join(options));
  while (group.size() < 3) {
    TANDEM_ASSIGN_OR_RETURN(const auto grown, group.Grow());
    group = grown.value_or(group);
  }
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return group.size();
}

TEST(NcclTest, AGroupAdmitsAJoiner) {
  EXPECT_THAT(RunRanks(NcclRanks(3), GrowOnOneGpu), Each(IsOkAndHolds(3)));
}

TEST(NcclTest, ADeviceThatIsNotThereIsToldToEveryRank) {
  EXPECT_THAT(
      RunRanks(NcclRanks(3), JoinOn, {0, 200, 400}),
      Each(FailsWith(StatusCode::kInvalidArgument, "there is no cuda:[24]00")));
}

TEST(NcclTest, TheDeviceIsTheOneGivenWhateverTheRank) {
  if (cuda::DeviceCount().value() < 2) GTEST_SKIP() << "needs two GPUs";
  EXPECT_THAT(RunRanks(NcclRanks(2), JoinOn, {1, 0}), Each(IsOk()));
}

TEST(NcclTest, TwoRanksOnOneGpuAreRefused) {
  EXPECT_THAT(RunRanks(NcclRanks(2), JoinOn, {0, 0}),
              Each(FailsWith(StatusCode::kFailedPrecondition,
                             "cannot start NCCL on cuda:0")));
}

// Returns the statuses of an allreduce of a CPU tensor, an allreduce of a GPU
// tensor, and Close.
absl::StatusOr<std::vector<absl::Status>> MixDevices(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = NcclOnOneGpu(rank)}));
  return std::vector{
      group.AllReduce(*Tensor::Zeros({4}, DType::kInt32)).Wait(),
      group.AllReduce(*Tensor::Zeros({4}, DType::kInt32, group.allocator()))
          .Wait(),
      group.Close()};
}

TEST(NcclTest, TakesOnlyItsGpusTensorsInEitherMode) {
  for (const char* blocking : {"0", "1"}) {
    RanksOptions options = NcclRanks(2);
    options.environment["NCCL_COMM_BLOCKING"] = blocking;
    EXPECT_THAT(RunRanks(options, MixDevices),
                Each(IsOkAndHolds(ElementsAre(
                    FailsWith(StatusCode::kUnimplemented,
                              "on the nccl backend: a tensor is on cpu"),
                    IsOk(), IsOk()))));
  }
}

// Holds up one of rank 0's barriers behind a stalled stream, and issues a
// barrier on a second group after it. The later one must not overtake, or ranks
// could run the two in different orders and deadlock. Returns whether it did.
absl::StatusOr<bool> IssueOnTwoGroups(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup first,
                          rank.Join({.backend = NcclOnOneGpu(rank)}));
  TANDEM_ASSIGN_OR_RETURN(const auto second, first.Subgroup({0, 1}));
  TANDEM_ASSIGN_OR_RETURN(const Stream stream, FirstGpu().NewStream());
  TANDEM_RETURN_IF_ERROR(first.Barrier().Wait());
  TANDEM_RETURN_IF_ERROR(second.value().Barrier().Wait());
  Promise<> stall;
  if (rank.index() == 0) stall.future().WaitOn(stream);
  const std::vector futures = {first.Barrier(), first.Barrier(stream),
                               second.value().Barrier()};
  const bool overtook =
      rank.index() == 0 && futures[2].WaitFor(absl::Milliseconds(100));
  stall.Set();
  TANDEM_RETURN_IF_ERROR(JoinAll(futures).Wait());
  return overtook;
}

TEST(NcclTest, GroupsOnOneGpuRunInTheOrderOfIssue) {
  EXPECT_THAT(RunRanks(NcclRanks(2), IssueOnTwoGroups),
              Each(IsOkAndHolds(false)));
}

// Rank 0 issues a barrier with rank 1 and then one with rank 2. Rank 1 is late.
// Returns whether the second ended, within `patience`, before the first.
absl::StatusOr<bool> OverlapTwoGroups(const Rank& rank, int patience_millis) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup all,
                          rank.Join({.backend = NcclOnOneGpu(rank)}));
  std::vector<ProcessGroup> pairs;
  for (const int peer : {1, 2}) {
    TANDEM_ASSIGN_OR_RETURN(const auto pair, all.Subgroup({0, peer}));
    if (!pair) continue;
    TANDEM_RETURN_IF_ERROR(pair->Barrier().Wait());  // Connects.
    pairs.push_back(*pair);
  }
  if (rank.index() == 1) TANDEM_RETURN_IF_ERROR(rank.Await("looked"));
  const std::vector futures = {pairs.front().Barrier(), rank.index() == 0
                                                            ? pairs[1].Barrier()
                                                            : Future<>()};
  const bool overlapped =
      futures[1].WaitFor(absl::Milliseconds(patience_millis));
  if (rank.index() == 0) rank.Open("looked");
  TANDEM_RETURN_IF_ERROR(JoinAll(futures).Wait());
  return overlapped;
}

TEST(NcclTest, GroupsOnOneGpuOverlap) {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  if (queues != nullptr && std::string_view(queues) == "1") {
    GTEST_SKIP() << "with one hardware queue, a kernel may hold up all others";
  }
  EXPECT_THAT(RunRanks(NcclRanks(3), OverlapTwoGroups, 10'000),
              Each(IsOkAndHolds(true)));
}

TEST(NcclTest, GroupsTakeTurnsUnlessNcclOrdersTheirLaunches) {
  RanksOptions options = NcclRanks(3);
  options.environment["NCCL_LAUNCH_ORDER_IMPLICIT"] = "0";
  EXPECT_THAT(RunRanks(options, OverlapTwoGroups, 100)[0], IsOkAndHolds(false));
}

// Makes a stream wait for the group's first collective and first transfer. NCCL
// sets up its connections on first use, which must not deadlock with a stream
// that is already waiting. Returns the first error, if any.
absl::Status WaitOnFirstCalls(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = NcclOnOneGpu(rank)}));
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor tensor,
      Tensor::Zeros({1000}, DType::kInt32, group.allocator()));
  const Stream stream = FirstGpu().default_stream();
  group.AllReduce(tensor).WaitOn(stream);
  (rank.index() == 0 ? group.Send(tensor, 1) : group.Recv(tensor, 0))
      .WaitOn(stream);
  TANDEM_RETURN_IF_ERROR(stream.Synchronize());
  return group.Close();
}

TEST(NcclTest, AStreamMayWaitForTheVeryFirstCalls) {
  EXPECT_THAT(RunRanks(NcclRanks(2), WaitOnFirstCalls), Each(IsOk()));
}

// Makes a stream of rank 0 wait for a barrier that rank 1 never issues, so that
// only the group's deadline can unblock it. Rank 0 returns the barrier's
// status.
absl::Status WaitOnAStreamForNoOne(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup parent,
                          rank.Join({.backend = NcclOnOneGpu(rank)}));
  TANDEM_ASSIGN_OR_RETURN(
      const auto group, parent.Subgroup({0, 1}, {.timeout = absl::Seconds(3)}));
  if (rank.index() == 1) return rank.Await("freed");
  const Stream stream = FirstGpu().default_stream();
  const Future<> barrier = group.value().Barrier();
  barrier.WaitOn(stream);
  TANDEM_RETURN_IF_ERROR(stream.Synchronize());
  rank.Open("freed");
  return barrier.Wait();
}

TEST(NcclTest, TheDeadlineFreesAStreamThatWaits) {
  EXPECT_THAT(RunRanks(NcclRanks(2), WaitOnAStreamForNoOne),
              ElementsAre(FailsWith(StatusCode::kDeadlineExceeded,
                                    "rank 1 .* did not arrive"),
                          IsOk()));
}

}  // namespace
}  // namespace tandem::test
