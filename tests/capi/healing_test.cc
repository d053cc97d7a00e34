// Tests regrouping, growing and joining through the C ABI, on real processes.

#include <cstdlib>
#include <string>
#include <tuple>
#include <vector>

#include "tandem/tests/capi/c_handles.h"
#include "tandem/tests/capi/forwarding_store.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;

// A rank, its group's epoch, initial size and parent ranks, and the group's sum
// of ones.
using Position = std::tuple<int, int64_t, int, std::vector<int>, int>;

absl::StatusOr<Position> PositionIn(tandem_group* group) {
  int sum = 1;
  TANDEM_RETURN_IF_ERROR(StatusOf(
      tandem_all_reduce(group, &sum, 1, TANDEM_INT32, TANDEM_SUM, nullptr)));
  const int* parents = nullptr;
  const size_t count = tandem_group_parent_ranks(group, &parents);
  return Position(tandem_group_rank(group), tandem_group_epoch(group),
                  tandem_group_initial_size(group), {parents, parents + count},
                  sum);
}

// Adds 1 to a counter in the group's own store, and returns its total once all
// ranks have.
int64_t CountInGroupStore(tandem_group* group) {
  Owned<tandem_store> store;
  int64_t total = 0;
  EXPECT_OK(StatusOf(tandem_group_store(group, Out(store))));
  EXPECT_OK(StatusOf(tandem_store_add(store.get(), "count", 1, &total)));
  EXPECT_OK(StatusOf(tandem_barrier(group, nullptr)));
  EXPECT_OK(StatusOf(tandem_store_add(store.get(), "count", 0, &total)));
  return total;
}

// Processes 0 to 2 form a job, and lose rank 1. The survivors regroup, and then
// admit process 3.
absl::StatusOr<Position> Heal(const Rank& rank, bool through_callbacks) {
  Owned<tandem_store> store;
  if (through_callbacks) {
    store = ConnectThroughCallbacks(std::stoi(std::getenv("MASTER_PORT")));
  }
  tandem_group_options options = {
      .struct_size = sizeof options, .timeout = 60'000, .store = store.get()};
  Owned<tandem_group> group;
  if (rank.index() == 3) {
    TANDEM_RETURN_IF_ERROR(rank.Await("regrouped"));
    TANDEM_RETURN_IF_ERROR(StatusOf(tandem_group_join(&options, Out(group))));
  } else {
    options.rank = rank.index();
    options.size = 3;
    TANDEM_ASSIGN_OR_RETURN(const auto first, JoinInC(options));
    if (rank.index() == 1) {
      rank.Open("formed");
      return rank.Await("never");
    }
    EXPECT_THAT(PositionIn(first.get()),
                FailsWith(StatusCode::kUnavailable, "rank 1"));
    Owned<tandem_group> survivors;
    TANDEM_RETURN_IF_ERROR(
        StatusOf(tandem_group_regroup(first.get(), nullptr, Out(survivors))));
    EXPECT_THAT(
        PositionIn(survivors.get()),
        IsOkAndHolds(FieldsAre(rank.index() / 2, 1, 3, ElementsAre(0, 2), 2)));
    EXPECT_EQ(CountInGroupStore(survivors.get()), 2);
    EXPECT_OK(
        StatusOf(tandem_group_grow(survivors.get(), nullptr, Out(group))));
    EXPECT_EQ(group, nullptr);
    rank.Open("regrouped");
    while (group == nullptr) {
      TANDEM_RETURN_IF_ERROR(
          StatusOf(tandem_group_grow(survivors.get(), nullptr, Out(group))));
    }
  }
  EXPECT_EQ(CountInGroupStore(group.get()), 3);
  return PositionIn(group.get());
}

TEST(CHealingTest, SurvivorsRegroupAndAdmitAProcess) {
  for (const bool through_callbacks : {false, true}) {
    SCOPED_TRACE(through_callbacks);
    Ranks ranks(4, Heal, through_callbacks);
    ASSERT_OK(ranks.Await("formed"));
    ranks.Kill(1);
    EXPECT_THAT(ranks.outcome(0),
                IsOkAndHolds(FieldsAre(0, 2, 3, ElementsAre(0, 1, -1), 3)));
    EXPECT_THAT(ranks.outcome(2),
                IsOkAndHolds(FieldsAre(1, 2, 3, ElementsAre(0, 1, -1), 3)));
    EXPECT_THAT(ranks.outcome(3),
                IsOkAndHolds(FieldsAre(2, 2, 3, IsEmpty(), 3)));
  }
}

// Rank 1 gives tandem_group_grow a struct that it refuses.
absl::Status GrowWithAWrongStruct(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC());
  const tandem_regroup_options options = {rank.index() == 1 ? 0
                                                            : sizeof options};
  Owned<tandem_group> next;
  absl::Status status =
      StatusOf(tandem_group_grow(group.get(), &options, Out(next)));
  if (rank.index() == 0) rank.Open("failed");
  TANDEM_RETURN_IF_ERROR(rank.Await("failed"));
  return status;
}

TEST(CHealingTest, ARefusedGrowFailsTheOtherRanks) {
  EXPECT_THAT(
      RunRanks(2, GrowWithAWrongStruct),
      ElementsAre(FailsWith(StatusCode::kCancelled, "struct_size"),
                  FailsWith(StatusCode::kInvalidArgument, "struct_size")));
}

// Rank 1 aborts. Returns whether this rank takes the error for a loss.
absl::StatusOr<int> PollForAnAbort(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC());
  if (rank.index() == 0) {
    EXPECT_EQ(tandem_group_check_peers(group.get()), nullptr);
    rank.Open("checked");
  } else {
    TANDEM_RETURN_IF_ERROR(rank.Await("checked"));
    EXPECT_EQ(tandem_group_abort(group.get(), "enough"), nullptr);
  }
  Owned<tandem_error> error;
  while (!error) error.reset(tandem_group_check_peers(group.get()));
  return tandem_error_is_loss(error.get(), rank.index());
}

TEST(CHealingTest, AnAbortIsALossToThePeersOnly) {
  EXPECT_THAT(RunRanks(2, PollForAnAbort),
              ElementsAre(IsOkAndHolds(1), IsOkAndHolds(0)));
  EXPECT_EQ(tandem_error_is_loss(nullptr, 0), 0);
}

absl::Status HealWithBadArguments(const Rank& /*rank*/) {
  const auto expect = [](tandem_error* error, const char* words,
                         StatusCode code = StatusCode::kInvalidArgument) {
    EXPECT_THAT(StatusOf(error), FailsWith(code, words));
  };
  Owned<tandem_group> next;
  tandem_group_options join = {.struct_size = sizeof join, .timeout = 20};
  expect(tandem_group_join(&join, Out(next)), "admitted",
         StatusCode::kDeadlineExceeded);
  join.size = 1;
  expect(tandem_group_join(&join, Out(next)), "must give neither");

  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC());
  expect(tandem_group_regroup(nullptr, nullptr, Out(next)), "`group`");
  expect(tandem_group_grow(nullptr, nullptr, Out(next)), "`group`");
  expect(tandem_group_regroup(group.get(), nullptr, nullptr), "`new_group`");
  tandem_regroup_options options = {.struct_size = sizeof options,
                                    .patience = 20,
                                    .min_size = 2,
                                    .max_size = 1};
  expect(tandem_group_grow(group.get(), &options, Out(next)), "20ms, 2 and 1");
  expect(tandem_group_regroup(group.get(), &options, Out(next)), "at least 2",
         StatusCode::kFailedPrecondition);
  EXPECT_EQ(next, nullptr);

  tandem_error_free(tandem_group_close(group.get(), 0));
  Owned<tandem_store> store;
  expect(tandem_group_store(group.get(), Out(store)), "closed",
         StatusCode::kFailedPrecondition);
  EXPECT_EQ(tandem_group_epoch(nullptr), -1);
  EXPECT_EQ(tandem_group_initial_size(nullptr), 0);
  EXPECT_EQ(tandem_group_parent_ranks(nullptr, nullptr), 0);
  return absl::OkStatus();
}

TEST(CHealingTest, RefusesBadArguments) {
  EXPECT_THAT(RunRanks(1, HealWithBadArguments), ElementsAre(IsOk()));
}

}  // namespace
}  // namespace tandem::test
