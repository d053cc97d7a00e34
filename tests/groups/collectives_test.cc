// Tests collectives on the default backend of one host, shm: their results at
// each size and in each kind of memory, their futures and callbacks, and the
// validation of their arguments. tests/conformance has the cases that apply to
// every backend.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <latch>
#include <numeric>
#include <random>
#include <thread>
#include <tuple>
#include <vector>

#include "tandem/c10d/shm/shm.h"
#include "tandem/core/executor.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;

// Returns a CPU tensor of int32 that holds first, first + 1, and so on.
Tensor Counting(absl::Span<const int64_t> shape, int first,
                const Allocator& allocator = {}) {
  Tensor tensor = Tensor::Empty(shape, DType::kInt32, allocator).value();
  std::iota(tensor.data<int>(), tensor.data<int>() + tensor.numel(), first);
  return tensor;
}

// Returns the elements of a contiguous tensor of int32.
std::vector<int> Values(const Tensor& tensor) {
  return {tensor.data<int>(), tensor.data<int>() + tensor.numel()};
}

// Where the tensors lie: in ordinary memory, in the group's pool
// (group.allocator()), or in the pool on even ranks only.
enum class Memory { kOrdinary, kPooled, kMixed };

// Runs an allreduce, a barrier and a broadcast at element counts on both sides
// of each size at which the algorithm changes. Returns the counts at which a
// result was wrong.
absl::StatusOr<std::vector<int>> FindWrongSizes(const Rank& rank,
                                                Memory memory) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const bool pooled = memory == Memory::kPooled ||
                      (memory == Memory::kMixed && rank.index() % 2 == 0);
  const Allocator allocator = pooled ? group.allocator() : Allocator();
  const int ranks = group.size();
  std::vector<int> wrong;
  for (const int count : {0, 1, 8, 9, 2048, 2049, 16'384, 16'385, 300'001}) {
    // Each rank's tensor starts at a different offset within a page. Element i
    // of rank r is 1000 r + i.
    const auto input = [&] {
      return Counting({count + rank.index()}, 999 * rank.index(), allocator)
          .Slice(0, rank.index(), count + rank.index())
          .value();
    };
    const Tensor sum = input();
    const Tensor copy = input();
    TANDEM_RETURN_IF_ERROR(JoinAll({group.AllReduce(sum), group.Barrier(),
                                    group.Broadcast(copy, ranks - 1)})
                               .Wait());
    for (int i = 0; i < count; ++i) {
      if (sum.data<int>()[i] == 500 * ranks * (ranks - 1) + ranks * i &&
          copy.data<int>()[i] == 1000 * (ranks - 1) + i) {
        continue;
      }
      wrong.push_back(count);
      break;
    }
  }
  TANDEM_RETURN_IF_ERROR(group.Close());
  return wrong;
}

// The parameters are the number of ranks and the kind of memory.
class SizesTest : public ::testing::TestWithParam<std::tuple<int, Memory>> {};
INSTANTIATE_TEST_SUITE_P(Shm, SizesTest,
                         ::testing::Combine(::testing::Values(1, 2, 3, 5),
                                            ::testing::Values(Memory::kOrdinary,
                                                              Memory::kPooled,
                                                              Memory::kMixed)));

TEST_P(SizesTest, AllReduceAndBroadcastAreRight) {
  const auto [ranks, memory] = GetParam();
  EXPECT_THAT(RunRanks(ranks, FindWrongSizes, memory),
              Each(IsOkAndHolds(IsEmpty())));
}

TEST(CollectivesTest, ManyMoreRanksThanCores) {
  EXPECT_THAT(RunRanks(19, FindWrongSizes, Memory::kMixed),
              Each(IsOkAndHolds(IsEmpty())));
}

// Averages the same 100 random floats twice: alone, and in the middle of a
// large tensor, which takes another algorithm. Returns both results.
absl::StatusOr<std::tuple<std::vector<float>, std::vector<float>>>
SumAloneAndEmbedded(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  std::mt19937 random(rank.index());
  std::vector<float> large(100'000);
  for (float& value : large) {
    value = std::normal_distribution<float>(0, 1e3)(random);
  }
  std::vector<float> alone(large.begin() + 77'777, large.begin() + 77'877);
  TANDEM_RETURN_IF_ERROR(
      group.AllReduce(Tensor::Borrow(absl::MakeSpan(alone)), ReduceOp::kAverage)
          .Wait());
  TANDEM_RETURN_IF_ERROR(
      group.AllReduce(Tensor::Borrow(absl::MakeSpan(large)), ReduceOp::kAverage)
          .Wait());
  return std::tuple(
      alone, std::vector(large.begin() + 77'777, large.begin() + 77'877));
}

TEST(CollectivesTest, FloatsGetTheSameBitsOnEveryRankAndAtEverySize) {
  const auto outcomes = RunRanks(4, SumAloneAndEmbedded);
  ASSERT_OK(outcomes[0]);
  const std::vector<float>& expected = std::get<0>(*outcomes[0]);
  EXPECT_THAT(outcomes, Each(IsOkAndHolds(FieldsAre(expected, expected))));
}

// Allreduces the first column of a 2 by 3 matrix twice, and broadcasts the
// last, waiting only for the broadcast. Returns the matrix.
absl::StatusOr<std::vector<int>> ReduceAndBroadcastColumns(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor matrix = Counting({2, 3}, 10 * rank.index());
  // Hold rank 1 back, so that rank 0 issues all three before any has run. The
  // second allreduce must still see the result of the first.
  if (rank.index() == 1) TANDEM_RETURN_IF_ERROR(rank.Await("issued"));
  group.AllReduce(*matrix.Slice(1, 0, 1));
  group.AllReduce(*matrix.Slice(1, 0, 1));
  const Future<> last = group.Broadcast(*matrix.Slice(1, 2, 3), 0);
  rank.Open("issued");
  TANDEM_RETURN_IF_ERROR(last.Wait());
  return Values(matrix);
}

TEST(CollectivesTest, StridedTensorsArePackedInOrder) {
  EXPECT_THAT(RunRanks(2, ReduceAndBroadcastColumns),
              ElementsAre(IsOkAndHolds(ElementsAre(20, 1, 2, 32, 4, 5)),
                          IsOkAndHolds(ElementsAre(20, 11, 2, 32, 14, 5))));
}

// Sums the float16 values 2048, 1 and 1 of three ranks, with AllReduce and with
// ReduceScatter, and returns both sums. Accumulating in float16 would round
// each 2048 + 1 down to 2048.
absl::StatusOr<std::vector<float>> SumHalves(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Float16 own = Float16::FromFloat(rank.index() == 0 ? 2048 : 1);
  std::vector<Float16> all(3, own);
  std::vector<Float16> sums(2, own);
  const Tensor tensor = Tensor::Borrow(absl::MakeSpan(sums));
  TANDEM_RETURN_IF_ERROR(group.AllReduce(*tensor.Slice(0, 0, 1)).Wait());
  TANDEM_RETURN_IF_ERROR(group
                             .ReduceScatter(Tensor::Borrow(absl::MakeSpan(all)),
                                            *tensor.Slice(0, 1, 2))
                             .Wait());
  return std::vector{sums[0].ToFloat(), sums[1].ToFloat()};
}

TEST(CollectivesTest, HalfPrecisionAccumulatesInFloat32) {
  EXPECT_THAT(RunRanks(3, SumHalves),
              Each(IsOkAndHolds(ElementsAre(2050, 2050))));
}

// Issues a large allreduce for which only rank 1 waits, so that rank 0's helper
// thread must do that rank's share. Returns OK once it has finished.
absl::Status IgnoreTheFuture(const Rank& rank, bool after_idling) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  // Stay idle for long enough that the helper thread goes to sleep.
  if (after_idling) absl::SleepFor(absl::Milliseconds(30));
  const Future<> future = group.AllReduce(Counting({1'000'000}, 0));
  if (rank.index() == 0) return rank.Await("finished");
  TANDEM_RETURN_IF_ERROR(future.Wait());
  rank.Open("finished");
  return absl::OkStatus();
}

TEST(FuturesTest, WorkThatNobodyWaitsForCompletes) {
  for (const bool after_idling : {false, true}) {
    EXPECT_THAT(RunRanks(2, IgnoreTheFuture, after_idling), Each(IsOk()));
  }
}

// Blocks one callback of rank 0, while a later callback issues a second
// allreduce and waits for it. Returns the tensor, which is summed twice.
absl::StatusOr<std::vector<int>> ChainPastABlockedCallback(const Rank& rank) {
  std::latch release(1);
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor tensor = Counting({2}, rank.index());
  if (rank.index() == 1) TANDEM_RETURN_IF_ERROR(rank.Await("attached"));
  // Rank 1 is held back, so rank 0's barrier cannot be final yet. This callback
  // therefore does not run inline, where it would block the rank.
  const Future<> blocked = group.Barrier().Then([&] {
    if (rank.index() == 0) release.wait();
  });
  const Future<> chained = group.AllReduce(tensor).Then(
      [&] { return group.AllReduce(tensor).Wait(); });
  rank.Open("attached");
  const absl::Status status = chained.Wait();
  release.count_down();
  TANDEM_RETURN_IF_ERROR(JoinAll({Future<>(status), blocked}).Wait());
  return Values(tensor);
}

TEST(FuturesTest, CallbacksMayBlockAndIssueCollectives) {
  EXPECT_THAT(RunRanks(2, ChainPastABlockedCallback),
              Each(IsOkAndHolds(ElementsAre(2, 6))));
}

// Drops the last handle of a group while an allreduce is pending. With
// `in_callback`, a callback holds that handle and issues one more allreduce.
// Returns the result.
absl::StatusOr<std::vector<int>> DropTheGroupWithWorkPending(const Rank& rank,
                                                             bool in_callback) {
  const Tensor tensor = Counting({2}, rank.index());
  Future<> future;
  {
    TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
    future = group.AllReduce(tensor);
    if (in_callback) {
      future = future.Then(
          [group, tensor] { return group.AllReduce(tensor, ReduceOp::kMax); });
    }
  }
  TANDEM_RETURN_IF_ERROR(future.Wait());
  return Values(tensor);
}

TEST(FuturesTest, PendingWorkOutlivesTheLastHandle) {
  EXPECT_THAT(RunRanks(2, DropTheGroupWithWorkPending, false),
              Each(IsOkAndHolds(ElementsAre(1, 3))));
  EXPECT_THAT(RunRanks(2, DropTheGroupWithWorkPending, true),
              Each(IsOkAndHolds(ElementsAre(1, 3))));
}

// Drops a group's last handle on a pool thread, and holds up the group's
// destruction until the process has begun to exit. The library's exit handler
// must wait for the destruction; otherwise the process exits with code 1.
absl::Status ExitWhileClosing(const Rank& rank) {
  static std::latch closing(1);
  static std::latch exiting(1);
  static std::latch closed(1);
  // Exit handlers run newest first, so the library's, which Join registers,
  // runs between this function's two.
  std::atexit([] {
    if (!closed.try_wait()) std::_Exit(1);
  });
  // The backend factory owns this, so the deleter runs when the group's state
  // is destroyed.
  std::shared_ptr<void> on_deletion(nullptr, [rank](void*) {
    closing.count_down();
    exiting.wait();
    rank.Open("a round trip to the store");
    closed.count_down();
  });
  TANDEM_ASSIGN_OR_RETURN(
      ProcessGroup group,
      rank.Join({.backend =
                     [token = std::move(on_deletion)](auto& context) {
                       return c10d::ShmBackend()(context);
                     }}));
  std::atexit([] { exiting.count_down(); });
  ThreadPool(1).Execute([last = std::move(group)] {});
  closing.wait();
  return absl::OkStatus();
}

TEST(FuturesTest, AnExitWaitsForACloseThatACallbackBegan) {
  EXPECT_OK(RunRanks(1, ExitWhileClosing)[0]);
}

// Issues 40 allreduces, and waits for each on a thread of its own. Returns how
// many gave the right result.
absl::StatusOr<int> WaitFromSeveralThreads(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  std::atomic<int> correct = 0;
  {
    std::vector<std::jthread> waiters;
    for (int i = 0; i < 40; ++i) {
      const Tensor tensor = Counting({30'000}, i);
      waiters.emplace_back(
          [&correct, tensor, i, future = group.AllReduce(tensor)] {
            if (future.Wait().ok() &&
                tensor.data<int>()[29'999] == 2 * (29'999 + i)) {
              ++correct;
            }
          });
    }
  }
  return correct.load();
}

TEST(FuturesTest, SeveralThreadsWaitOnOneGroup) {
  EXPECT_THAT(RunRanks(2, WaitFromSeveralThreads), Each(IsOkAndHolds(40)));
}

// Returns the statuses of three invalid collectives that every rank makes, a
// valid one, two calls of Close, and a barrier on the closed group.
absl::StatusOr<std::vector<absl::Status>> MakeBadCalls(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor floats = Tensor::Zeros({1}, DType::kFloat32).value();
  std::vector<absl::Status> statuses = {
      group.AllReduce(floats, ReduceOp::kBitOr).Wait(),
      group.Broadcast(floats, 2).Wait(),
      group.AllReduce(*floats.Expand({4})).Wait(),
      group.AllReduce(floats).Wait(),
      group.Close(),
      group.Close(),
      group.Barrier().Wait()};
  return statuses;
}

TEST(CollectivesTest, GroupSurvivesACallThatEveryRankRefuses) {
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(
      RunRanks(2, MakeBadCalls),
      Each(IsOkAndHolds(ElementsAre(
          invalid("AllReduce: .*bit-or is not defined for float32"),
          invalid("Broadcast: root 2"), invalid("repeats"), IsOk(), IsOk(),
          IsOk(), FailsWith(StatusCode::kFailedPrecondition, "closed")))));
}

// Returns the statuses of calls whose tensors have the wrong size or type,
// overlap, or do not match their counts; and last, that of a valid barrier.
absl::StatusOr<std::vector<absl::Status>> GiveWrongSizes(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor two = Counting({2}, 0);
  const Tensor four = Counting({4}, 0);
  return std::vector{
      group.AllGather(two, Counting({5}, 0)).Wait(),
      group.AllGather(two, *Tensor::Zeros({4}, DType::kInt8)).Wait(),
      group.AllGather(*four.Slice(0, 1, 3), four).Wait(),
      group.AllGather(two, four, {2}).Wait(),
      group.AllGather(two, four, {3, 1}).Wait(),
      group.ReduceScatter(Counting({3}, 0), two, {2, 2}).Wait(),
      group.AllToAll(four, four).Wait(),
      group.AllToAll(two, four).Wait(),
      group.AllToAll(four, two, {5, -1}, {1, 1}).Wait(),
      group.AllToAll(four, two, {INT64_MAX, 1}, {1, 1}).Wait(),
      group.AllToAll(four, two, {2, 2}, {1, 1}).Wait(),
      group.Barrier().Wait()};
}

TEST(CollectivesTest, WrongSizesAndOverlapsAreRefused) {
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(
      RunRanks(2, GiveWrongSizes),
      Each(IsOkAndHolds(ElementsAre(
          invalid(
              "AllGather: the output is int32\\[5\\], and must have 2 times"),
          invalid("differ in type"),
          invalid(
              "the input, int32\\[2\\], and the output, int32\\[4\\], overlap"),
          invalid("1 counts for 2 ranks"),
          invalid("count for this rank is [13]"),
          invalid("add up to 4, and the input"), invalid("overlap"),
          invalid("the same elements"), invalid("rank 1 is -1"),
          invalid("overflows"),
          invalid("sends itself 2 elements, and receives 1"), IsOk()))));
}

// Returns the statuses of calls that would write an element twice; and last,
// that of a valid barrier.
absl::StatusOr<std::vector<absl::Status>> WriteTwice(const Rank& rank) {
  using c10d::PeerOp;
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const int peer = 1 - rank.index();
  const Tensor four = Counting({4}, 0);
  const Tensor two = Counting({2}, 0);
  const Tensor windows =
      Tensor::View(four.storage(), {2, 2}, {1, 1}, 0, DType::kInt32).value();
  const Tensor column = four.Reshape({2, 2})->Slice(1, 1, 2).value();
  const PeerOp send = PeerOp::Send(two, peer);
  return std::vector{
      group.AllReduce(windows).Wait(),
      group.AllGather(two, windows).Wait(),
      group.Batch({PeerOp::Send(four, peer), PeerOp::Recv(windows, peer)})
          .Wait(),
      group
          .Batch({send, PeerOp::Recv(two, peer), send, PeerOp::Recv(two, peer)})
          .Wait(),
      group
          .Batch({PeerOp::Recv(column, peer),
                  PeerOp::Recv(*four.Slice(0, 2, 4), peer), send, send})
          .Wait(),
      group.Barrier().Wait()};
}

TEST(CollectivesTest, OutputsThatOverlapAreRefused) {
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(
      RunRanks(2, WriteTwice),
      Each(IsOkAndHolds(ElementsAre(
          invalid("^AllReduce: .*strides \\[1, 1\\] repeats"),
          invalid("^AllGather: .* repeats"), invalid("^Batch: .* repeats"),
          invalid("^Batch: the receives at indices 1 and 3 overlap"),
          invalid("^Batch: the receives at indices 0 and 1 overlap"),
          IsOk()))));
}

// Makes calls whose operands share memory and yet have one meaning, each on a
// matrix that starts as [[0, 1], [2, 3]] plus ten times the rank. Returns the
// matrix after each call.
absl::StatusOr<std::vector<std::vector<int>>> ShareMemory(const Rank& rank) {
  using c10d::PeerOp;
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const int peer = 1 - rank.index();
  const Tensor matrix = Counting({2, 2}, 10 * rank.index());
  const Tensor left = matrix.Slice(1, 0, 1).value();
  const Tensor right = matrix.Slice(1, 1, 2).value();
  const Tensor top = matrix.Slice(0, 0, 1).value();
  std::vector<std::vector<int>> results;
  const auto record = [&](const Future<>& call) {
    TANDEM_RETURN_IF_ERROR(call.Wait());
    results.push_back(Values(matrix));
    return matrix.CopyFrom(Counting({2, 2}, 10 * rank.index()));
  };
  TANDEM_RETURN_IF_ERROR(record(group.AllReduce({left, right, left, top})));
  TANDEM_RETURN_IF_ERROR(record(group.AllGather(right, matrix)));
  TANDEM_RETURN_IF_ERROR(
      record(group.AllToAll(matrix, *matrix.Transpose(0, 1))));
  TANDEM_RETURN_IF_ERROR(
      record(group.Batch({PeerOp::Recv(left, peer), PeerOp::Recv(right, peer),
                          PeerOp::Send(top, peer), PeerOp::Send(left, peer)})));
  return results;
}

TEST(CollectivesTest, OperandsMayShareMemoryIfTheResultIsUnambiguous) {
  using Results = std::vector<std::vector<int>>;
  EXPECT_THAT(RunRanks(2, ShareMemory),
              ElementsAre(IsOkAndHolds(Results{{10, 12, 14, 16},
                                               {1, 3, 11, 13},
                                               {0, 10, 1, 11},
                                               {10, 10, 11, 12}}),
                          IsOkAndHolds(Results{{10, 12, 14, 16},
                                               {1, 3, 11, 13},
                                               {2, 12, 3, 13},
                                               {0, 0, 1, 2}})));
}

// Broadcasts from read-only memory, which must work, and then returns the
// status of an allreduce that would write to it.
absl::Status UseConstants(const Rank& rank) {
  static constexpr std::array<int, 2> kConstants = {1, 2};
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor constants = Tensor::Borrow(absl::MakeSpan(kConstants));
  TANDEM_RETURN_IF_ERROR(Annotate(
      group.Broadcast(rank.index() == 0 ? constants : Counting({2}, 0), 0)
          .Wait(),
      "as input"));
  return group.AllReduce(*constants.Slice(0, 0, 1)).Wait();
}

TEST(CollectivesTest, BorrowedConstantsAreReadButNeverWritten) {
  EXPECT_THAT(
      RunRanks(2, UseConstants),
      Each(FailsWith(StatusCode::kInvalidArgument, "^AllReduce: .*read-only")));
}

}  // namespace
}  // namespace tandem::test
