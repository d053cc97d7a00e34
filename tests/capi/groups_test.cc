// Tests the groups, operations and futures of the C ABI, on real processes.

#include <array>
#include <cstdint>
#include <future>
#include <string>
#include <tuple>
#include <vector>

#include "tandem/tests/capi/c_handles.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using Ints = std::vector<int32_t>;

// Runs each operation on arrays on two ranks, with root 1, and returns what it
// left in its output. Rank r's input is {10 r + 1, 10 r + 2}.
absl::StatusOr<std::vector<Ints>> RunEachOperation(const Rank& /*rank*/,
                                                   const std::string& backend) {
  TANDEM_ASSIGN_OR_RETURN(const auto owner,
                          JoinInC({.backend = backend.c_str()}));
  tandem_group* const group = owner.get();
  EXPECT_EQ(tandem_group_backend(group), backend);
  const int me = tandem_group_rank(group);
  const Ints input = {10 * me + 1, 10 * me + 2};
  const int32_t* const in = input.data();
  std::vector<Ints> out(9, input);
  constexpr tandem_dtype kType = TANDEM_INT32;
  for (tandem_error* error : {
           tandem_barrier(group, nullptr),
           tandem_broadcast(group, out[0].data(), 2, kType, 1, nullptr),
           tandem_all_reduce(group, out[1].data(), 2, kType, TANDEM_SUM,
                             nullptr),
           tandem_reduce(group, out[2].data(), 2, kType, TANDEM_MIN, 1,
                         nullptr),
           tandem_all_gather(group, in, out[3].data(), 1, kType, nullptr),
           tandem_gather(group, in, me == 1 ? out[4].data() : nullptr, 1, kType,
                         1, nullptr),
           tandem_scatter(group, me == 1 ? in : nullptr, out[5].data(), 1,
                          kType, 1, nullptr),
           tandem_reduce_scatter(group, in, out[6].data(), 1, kType,
                                 TANDEM_PRODUCT, nullptr),
           tandem_all_to_all(group, in, out[7].data(), 1, kType, nullptr),
           me == 1 ? tandem_send(group, in, 2, kType, 0, 5, nullptr)
                   : tandem_recv(group, out[8].data(), 2, kType, 1, 5, nullptr),
           tandem_group_close(group, TANDEM_FOREVER),
       }) {
    EXPECT_OK(StatusOf(error));
  }
  return out;
}

TEST(CGroupTest, RunsEachOperation) {
  const std::vector<Ints> first = {{11, 12}, {12, 14}, {1, 2},  {1, 11}, {1, 2},
                                   {11, 2},  {11, 2},  {1, 11}, {11, 12}};
  const std::vector<Ints> second = {{11, 12}, {12, 14}, {1, 2},
                                    {1, 11},  {1, 11},  {12, 12},
                                    {24, 12}, {2, 12},  {11, 12}};
  for (const char* backend : {"shm", "tcp"}) {
    EXPECT_THAT(RunRanks(2, RunEachOperation, backend),
                ElementsAre(IsOkAndHolds(first), IsOkAndHolds(second)));
  }
}

// Gathers one element of rank 0 and two of rank 1 into the even elements of an
// array, backwards. Then the ranks swap the array's first element in a batch.
absl::StatusOr<Ints> UseTheGeneralForm(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC());
  Ints input = {rank.index() + 1, 3};
  Ints output(5, 10 * rank.index());
  const std::array<int64_t, 2> counts = {1, 2};
  const int64_t total = 3;
  const int64_t stride = -2;
  const tandem_tensor part = {input.data(), TANDEM_INT32, 1,
                              &counts[rank.index()]};
  const tandem_tensor whole = {&output[4], TANDEM_INT32, 1, &total, &stride};
  const tandem_collective gather = {.struct_size = sizeof gather,
                                    .kind = TANDEM_ALL_GATHER,
                                    .inputs = &part,
                                    .num_inputs = 1,
                                    .outputs = &whole,
                                    .num_outputs = 1,
                                    .output_counts = counts.data()};
  TANDEM_RETURN_IF_ERROR(StatusOf(tandem_issue(group.get(), &gather, nullptr)));
  const tandem_tensor scalar = {&output[1], TANDEM_INT32};
  const std::array<tandem_transfer, 2> swap = {
      {{scalar, 0, 1 - rank.index()}, {scalar, 1, 1 - rank.index()}}};
  const tandem_batch batch = {sizeof batch, swap.data(), swap.size()};
  TANDEM_RETURN_IF_ERROR(
      StatusOf(tandem_issue_batch(group.get(), &batch, nullptr)));
  return output;
}

TEST(CGroupTest, TakesStridesCountsAndBatches) {
  EXPECT_THAT(RunRanks(2, UseTheGeneralForm),
              ElementsAre(IsOkAndHolds(Ints{3, 10, 2, 0, 1}),
                          IsOkAndHolds(Ints{3, 0, 2, 10, 1})));
}

// Rank 0 receives from any rank with a callback and no waiter. That callback
// adds another to the same future, which must run at once.
absl::Status ReceiveWithCallbacks(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC());
  int32_t value = 7 * rank.index();
  if (rank.index() == 1) {
    TANDEM_RETURN_IF_ERROR(rank.Await("pending"));
    return StatusOf(
        tandem_send(group.get(), &value, 1, TANDEM_INT32, 0, 0, nullptr));
  }
  struct State {
    Owned<tandem_future> future;
    bool inner_ran = false;
    std::promise<bool> inner_ran_at_once;
  } state;
  TANDEM_RETURN_IF_ERROR(
      StatusOf(tandem_recv(group.get(), &value, 1, TANDEM_INT32,
                           TANDEM_ANY_RANK, 0, Out(state.future))));
  tandem_future* const future = state.future.get();
  EXPECT_EQ(tandem_future_wait_for(future, 0), 0);
  EXPECT_EQ(tandem_future_wait_for(future, 5), 0);
  EXPECT_EQ(tandem_future_sender(future), -1);
  const auto outer = [](void* context, const tandem_error* error) {
    State& it = *static_cast<State*>(context);
    EXPECT_EQ(error, nullptr);
    EXPECT_OK(StatusOf(tandem_future_on_ready(
        it.future.get(),
        [](void* ran, const tandem_error*) { *static_cast<bool*>(ran) = true; },
        &it.inner_ran)));
    std::promise<bool>(std::move(it.inner_ran_at_once)).set_value(it.inner_ran);
  };
  std::future<bool> ran_at_once = state.inner_ran_at_once.get_future();
  EXPECT_OK(StatusOf(tandem_future_on_ready(future, outer, &state)));
  rank.Open("pending");
  EXPECT_TRUE(ran_at_once.get());
  EXPECT_EQ(value, 7);
  EXPECT_EQ(tandem_future_sender(future), 1);
  return StatusOf(tandem_future_wait(future));
}

TEST(CGroupTest, AFutureEndsWithNoWaiterAndRunsItsCallbacks) {
  EXPECT_THAT(RunRanks(2, ReceiveWithCallbacks), Each(IsOk()));
}

// Returns the size of this rank's subgroup from each way to make one, or 0.
absl::StatusOr<std::tuple<int, int, int>> MakeSubgroups(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC());
  Owned<tandem_group> listed;
  Owned<tandem_group> split;
  const std::array<int, 2> ranks = {2, 0};
  TANDEM_RETURN_IF_ERROR(StatusOf(
      tandem_group_subgroup(group.get(), ranks.data(), 2, Out(listed))));
  TANDEM_RETURN_IF_ERROR(StatusOf(
      tandem_group_split(group.get(), rank.index() - 1, 0, Out(split))));
  return std::tuple(tandem_group_rank(listed.get()),
                    tandem_group_size(listed.get()),
                    tandem_group_size(split.get()));
}

TEST(CGroupTest, MakesSubgroups) {
  EXPECT_THAT(RunRanks(3, MakeSubgroups),
              ElementsAre(IsOkAndHolds(FieldsAre(1, 2, 0)),
                          IsOkAndHolds(FieldsAre(-1, 0, 1)),
                          IsOkAndHolds(FieldsAre(0, 2, 1))));
}

// Rank 1 does what `fault` names, while the others wait in an allreduce.
absl::Status FailOnRankOne(const Rank& rank, const std::string& fault) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC());
  std::array<float, 2> values = {};
  int64_t count = 1;
  if (rank.index() == 1) {
    rank.Open("joined");
    if (fault == "silence") return rank.Await("never");
    if (fault == "abort") {
      return StatusOf(tandem_group_abort(group.get(), "why"));
    }
    if (fault == "count") count = 2;
    if (fault == "refusal") {
      EXPECT_FALSE(StatusOf(tandem_issue(group.get(), nullptr, nullptr)).ok());
    }
  }
  if (fault == "silence" && rank.size() == 2) {
    EXPECT_OK(StatusOf(tandem_group_set_timeout(group.get(), 20)));
  }
  Owned<tandem_future> future;
  // However early the group has failed, that is the future's error.
  EXPECT_OK(
      StatusOf(tandem_all_reduce(group.get(), values.data(), count,
                                 TANDEM_FLOAT32, TANDEM_SUM, Out(future))));
  return StatusOf(tandem_future_wait(future.get()));
}

TEST(CGroupTest, AnErrorHasItsCodeMessageAndRanks) {
  const auto expect = [](const absl::Status& error, StatusCode code,
                         const char* words) {
    EXPECT_THAT(error, FailsWith(code, words));
    EXPECT_THAT(c10d::RanksAtFault(error), ElementsAre(1));
  };
  expect(Ranks(3, FailOnRankOne, "count").outcome(0),
         StatusCode::kFailedPrecondition, "2 on rank 1");
  expect(Ranks(3, FailOnRankOne, "refusal").outcome(0),
         StatusCode::kFailedPrecondition, "refused");
  expect(Ranks(3, FailOnRankOne, "abort").outcome(0), StatusCode::kCancelled,
         "aborted: why");
  expect(Ranks(2, FailOnRankOne, "silence").outcome(0),
         StatusCode::kDeadlineExceeded, "after 20ms");
  Ranks ranks(3, FailOnRankOne, "silence");
  ASSERT_OK(ranks.Await("joined"));
  ranks.Kill(1);
  expect(ranks.outcome(0), StatusCode::kUnavailable, "rank 1");
}

absl::Status PassBadArguments(const Rank& /*rank*/) {
  TANDEM_ASSIGN_OR_RETURN(const auto owner, JoinInC());
  tandem_group* const group = owner.get();
  std::array<float, 2> values = {};
  void* const data = values.data();
  tandem_future* future = nullptr;
  const auto expect = [&](tandem_error* error, const char* words) {
    EXPECT_THAT(StatusOf(error),
                FailsWith(StatusCode::kInvalidArgument, words));
    EXPECT_EQ(future, nullptr);
  };
  constexpr tandem_dtype kType = TANDEM_FLOAT32;
  expect(tandem_barrier(nullptr, &future), "`group` is NULL");
  expect(tandem_broadcast(group, nullptr, 1, kType, 0, &future), "is NULL");
  expect(tandem_broadcast(group, data, -1, kType, 0, &future), "-1");
  expect(tandem_broadcast(group, data, 1, 99, 0, &future), "not a DType");
  expect(tandem_broadcast(group, data, 1, kType, 2, &future), "root 2");
  expect(tandem_broadcast(group, static_cast<char*>(data) + 1, 1, kType, 0,
                          &future),
         "not aligned");
  expect(tandem_all_reduce(group, data, 1, kType, -1, &future), "not defined");
  expect(tandem_all_gather(group, data, data, INT64_MAX / 4, kType, &future),
         "2\\^63");
  expect(tandem_send(group, data, 1, kType, TANDEM_ANY_RANK, 0, &future),
         "not a rank");
  const tandem_batch batch = {sizeof batch, nullptr, 1};
  expect(tandem_issue_batch(group, &batch, &future), "`transfers`");
  tandem_collective collective = {sizeof collective, 77};
  expect(tandem_issue(group, &collective, &future), "no kind of collective 77");
  collective = {};
  expect(tandem_issue(group, &collective, &future), "set struct_size");
  expect(tandem_future_wait(nullptr), "`future`");
  expect(tandem_group_set_timeout(group, 0), "must be positive");
  return StatusOf(tandem_barrier(group, nullptr));
}

TEST(CGroupTest, RefusesBadArgumentsAndStaysUsable) {
  EXPECT_THAT(RunRanks(2, PassBadArguments), Each(IsOk()));
}

TEST(CGroupTest, RefusesBadOptions) {
  EXPECT_THAT(JoinInC({.backend = "mpi"}).status(),
              FailsWith(StatusCode::kInvalidArgument,
                        "no backend \"mpi\".* ucx and nccl"));
  EXPECT_THAT(JoinInC({.rank = 1}).status(),
              FailsWith(StatusCode::kInvalidArgument, "size"));
  EXPECT_THAT(StatusOf(tandem_group_create(nullptr, nullptr)),
              FailsWith(StatusCode::kInvalidArgument, "NULL"));
}

absl::StatusOr<float> ReduceInGroupMemory(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(auto group, JoinInC());
  Owned<tandem_allocator> allocator;
  Owned<tandem_block> block;
  constexpr int64_t kCount = 1 << 18;
  EXPECT_OK(StatusOf(tandem_group_allocator(group.get(), Out(allocator))));
  EXPECT_OK(StatusOf(
      tandem_allocate(allocator.get(), 4 * kCount, nullptr, Out(block))));
  tandem_memory_stats stats = {sizeof stats};
  EXPECT_OK(StatusOf(tandem_allocator_stats(allocator.get(), &stats)));
  EXPECT_EQ(stats.live_bytes, 4 * kCount);
  auto* const values = static_cast<float*>(tandem_block_data(block.get()));
  std::fill_n(values, kCount, rank.index() + 1);
  TANDEM_RETURN_IF_ERROR(StatusOf(tandem_all_reduce(
      group.get(), values, kCount, TANDEM_FLOAT32, TANDEM_AVERAGE, nullptr)));
  group.reset();
  allocator.reset();
  return values[kCount - 1];
}

TEST(CGroupTest, GroupMemoryOutlivesItsGroup) {
  EXPECT_THAT(RunRanks(2, ReduceInGroupMemory), Each(IsOkAndHolds(1.5)));
}

}  // namespace
}  // namespace tandem::test
