// Tests how a group fails, on each transport: when ranks disagree, or one is
// killed, closes early, or is stopped and resumed; and above all when that rank
// also hosts the store.
//
// A rank that awaits the latch "never" idles until the test kills it.

#include <algorithm>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

// A number of floats that spans many pages.
constexpr int64_t kLarge = 100'000;

Tensor Ones(int64_t count, const Allocator& allocator = {}) {
  Tensor tensor = Tensor::Empty({count}, DType::kFloat32, allocator).value();
  std::fill_n(tensor.data<float>(), count, 1);
  return tensor;
}

// Returns whether every element of a contiguous float tensor equals `value`.
bool AllAre(const Tensor& tensor, float value) {
  return std::count(tensor.data<float>(), tensor.data<float>() + tensor.numel(),
                    value) == tensor.numel();
}

// The parameter is the name of a backend.
class FailureTest : public ::testing::TestWithParam<const char*> {
 protected:
  // Returns options for `size` ranks whose default backend is the parameter.
  static RanksOptions Job(int size, bool rank_zero_hosts = false) {
    RanksOptions options(size);
    options.rank_zero_hosts = rank_zero_hosts;
    options.environment["TANDEM_BACKEND"] = GetParam();
    return options;
  }
};
INSTANTIATE_TEST_SUITE_P(, FailureTest,
                         ::testing::Values("shm", "tcp", "ucx", "gloo"),
                         [](const auto& test) { return test.param; });

// Issues a collective in which rank 1 differs from the others in what `field`
// names. With "refusal", rank 1 first makes an invalid call, and so is one
// collective ahead. Returns the collective's status, that of a barrier after
// it, and whether the tensor is unchanged.
absl::StatusOr<std::tuple<absl::Status, absl::Status, bool>> Disagree(
    const Rank& rank, const std::string& field) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const auto differs = [&](const char* name) {
    return rank.index() == 1 && field == name;
  };
  const Tensor ones = Ones(kLarge, group.allocator());
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor tensor,
      Tensor::View(ones.storage(), {differs("count") ? 3 : kLarge},
                   differs("type") ? DType::kInt32 : DType::kFloat32));
  if (differs("refusal")) group.AllReduce(tensor, ReduceOp::kBitAnd);
  const Future<> future =
      field == "root" ? group.Broadcast(tensor, differs("root") ? 1 : 0)
      : differs("collective")
          ? group.Barrier()
          : group.AllReduce(
                tensor, differs("reduction") ? ReduceOp::kMax : ReduceOp::kSum);
  const absl::Status status = future.Wait();
  return std::tuple(status, group.Barrier().Wait(), AllAre(ones, 1));
}

TEST_P(FailureTest, MismatchFailsEveryRankBeforeAnyDataIsUsed) {
  for (const auto& [field, message] :
       std::vector<std::pair<std::string, std::string>>{
           {"count", "element count: 100000 on ranks 0, 2; 3 on rank 1"},
           {"type", "element type: float32 on ranks 0, 2; int32 on rank 1"},
           {"reduction", "reduction: sum on ranks 0, 2; max on rank 1"},
           {"root", "root: 0 on ranks 0, 2; 1 on rank 1"},
           {"collective",
            "collective: AllReduce on ranks 0, 2; Barrier on rank 1"},
           {"refusal",
            "collective: AllReduce on ranks 0, 2; a refused call on rank 1"}}) {
    const auto named = FailsWith(StatusCode::kFailedPrecondition, message);
    EXPECT_THAT(RunRanks(Job(3), Disagree, field),
                Each(IsOkAndHolds(FieldsAre(named, named, true))))
        << field;
  }
}

// Blocks until each of `count` ranks has opened its latch "ready N".
void AwaitReady(const RankProcesses& ranks, int count) {
  for (int rank = 0; rank < count; ++rank) {
    ASSERT_OK(ranks.Await("ready " + std::to_string(rank)));
  }
}

// Repeats a large allreduce until one fails, and returns that error. With
// `pooled`, the tensor comes from the group's allocator.
absl::Status ReduceUntilItFails(const Rank& rank, bool pooled) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor tensor =
      Ones(2'000'000, pooled ? group.allocator() : Allocator());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  rank.Open("ready " + std::to_string(rank.index()));
  while (true) {
    TANDEM_RETURN_IF_ERROR(group.AllReduce(tensor, ReduceOp::kMax).Wait());
  }
}

TEST_P(FailureTest, StoresHostKilledAmidLargeTransfersIsNamed) {
  const RanksOptions options = Job(3, /*rank_zero_hosts=*/true);
  for (const bool pooled : {false, true}) {
    Ranks ranks(options, ReduceUntilItFails, pooled);
    AwaitReady(ranks, 3);
    ranks.Kill(0);
    for (const int survivor : {1, 2}) {
      EXPECT_THAT(ranks.outcome(survivor),
                  FailsWith(StatusCode::kUnavailable, "rank 0 .* died"));
    }
  }
}

// After one barrier, rank 0 closes the group while the others issue a second.
// Returns the status of that last call.
absl::Status LeaveAfterOneBarrier(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_RETURN_IF_ERROR(Annotate(group.Barrier().Wait(), "first"));
  return rank.index() == 0 ? group.Close() : group.Barrier().Wait();
}

TEST_P(FailureTest, RankThatClosesTooSoonIsNamed) {
  const RanksOptions options = Job(3, /*rank_zero_hosts=*/true);
  const auto named =
      FailsWith(StatusCode::kUnavailable,
                "^(Barrier #1|the group has failed).*rank 0 .* has closed");
  EXPECT_THAT(RunRanks(options, LeaveAfterOneBarrier),
              ElementsAre(::testing::_, named, named));
}

// Checks that a late peer cannot write to the tensor of a failed operation.
// Both ranks allreduce tensors from the group's allocator, which on shm a peer
// writes directly. Rank 1 is stopped before it can reduce, and resumes after
// rank 0 has aborted and refilled its tensor with 7. Returns the allreduce's
// status, and on rank 0 whether the sevens are intact.
absl::StatusOr<std::tuple<absl::Status, bool>> ResumeAfterTheFailure(
    const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor block = Ones(kLarge, group.allocator());
  if (rank.index() == 0) TANDEM_RETURN_IF_ERROR(rank.Await("stopped"));
  const Future<> future = group.AllReduce(*block.Slice(0, 5, kLarge - 5));
  if (rank.index() == 1) {
    rank.Open("exposed");
    const absl::Status status = future.Wait();
    rank.Open("resumed");
    return std::tuple(status, true);
  }
  group.Abort("gave up");
  const absl::Status status = future.Wait();
  std::fill_n(block.data<float>(), kLarge, 7);
  rank.Open("reused");
  TANDEM_RETURN_IF_ERROR(rank.Await("resumed"));
  return std::tuple(status, AllAre(block, 7));
}

TEST_P(FailureTest, ResumedRankCannotWriteToAFailedPeersTensor) {
  Ranks ranks(Job(2), ResumeAfterTheFailure);
  ASSERT_OK(ranks.Await("exposed"));
  ranks.Stop(1);
  ranks.Open("stopped");
  ASSERT_OK(ranks.Await("reused"));
  ranks.Resume(1);
  EXPECT_THAT(ranks.outcomes(),
              Each(IsOkAndHolds(FieldsAre(
                  FailsWith(StatusCode::kCancelled, "gave up"), true))));
}

// Rank 0 hosts the store, so its Close waits for rank 1, which never closes.
// Another thread aborts the group meanwhile. Returns the status of Close.
absl::Status AbortWhileClosing(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 1) return rank.Await("never");
  const std::jthread aborter([&] {
    absl::SleepFor(absl::Milliseconds(100));  // Lets Close start waiting.
    group.Abort("enough");
  });
  return group.Close();
}

TEST_P(FailureTest, AbortEndsTheWaitOfTheStoresHost) {
  EXPECT_THAT(
      Ranks(Job(2, /*rank_zero_hosts=*/true), AbortWhileClosing).outcome(0),
      ::testing::AnyOf(IsOk(), FailsWith(StatusCode::kCancelled, "enough")));
}

// Has rank 1 abort and close the group after the test has stopped rank 0, which
// hosts the store. Returns the status of Close.
absl::Status CloseWhileTheHostIsStopped(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  rank.Open("ready " + std::to_string(rank.index()));
  TANDEM_RETURN_IF_ERROR(rank.Await(rank.index() == 0 ? "never" : "stopped"));
  group.Abort("enough");
  return group.Close();
}

TEST_P(FailureTest, CloseDoesNotWaitForAStoppedStore) {
  const RanksOptions options = Job(2, /*rank_zero_hosts=*/true);
  Ranks ranks(options, CloseWhileTheHostIsStopped);
  AwaitReady(ranks, 2);
  ranks.Stop(0);
  ranks.Open("stopped");
  EXPECT_THAT(ranks.outcome(1), FailsWith(StatusCode::kCancelled, "enough"));
}

}  // namespace
}  // namespace tandem::test
