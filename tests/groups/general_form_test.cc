// Tests ProcessGroup::Issue, which takes lists of tensors and a timeout, and
// the other calls that frameworks need: SetTimeout and CloseOrAbort.

#include <cstdint>
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using c10d::OpKind;
using Numbers = std::vector<int32_t>;

// Returns tensors of `sizes` that view consecutive parts of `values`.
std::vector<Tensor> PartsOf(Numbers& values, const std::vector<int>& sizes) {
  std::vector<Tensor> parts;
  int start = 0;
  for (const int size : sizes) {
    parts.push_back(
        Tensor::Borrow(absl::MakeSpan(values).subspan(start, size)));
    start += size;
  }
  return parts;
}

// Issues `kind` on two ranks with root 1, from and into lists whose tensors do
// not end where the ranks' parts do. Rank r's input counts up from 10 r, and
// its output from 100 (r + 1). Returns the output.
absl::StatusOr<Numbers> IssueOnLists(const Rank& rank, OpKind kind, int inputs,
                                     int outputs) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  Numbers input(inputs);
  Numbers output(outputs);
  std::iota(input.begin(), input.end(), 10 * rank.index());
  std::iota(output.begin(), output.end(), 100 * (rank.index() + 1));
  TANDEM_RETURN_IF_ERROR(
      group
          .Issue({.kind = kind,
                  .input = PartsOf(input, {1, 0, inputs - 1}),
                  .output = PartsOf(output, {outputs - 1, 1}),
                  .root = 1,
                  .op = ReduceOp::kSum})
          .Wait());
  return output;
}

TEST(GeneralFormTest, TakesListsOfTensorsEndToEnd) {
  const auto expect = [](OpKind kind, int inputs, const Numbers& first,
                         const Numbers& second) {
    EXPECT_THAT(
        RunRanks(2, IssueOnLists, kind, inputs, static_cast<int>(first.size())),
        ::testing::ElementsAre(IsOkAndHolds(first), IsOkAndHolds(second)))
        << NameOf(kind);
  };
  expect(OpKind::kBarrier, 2, {100, 101}, {200, 201});
  expect(OpKind::kBroadcast, 2, {200, 201}, {200, 201});
  expect(OpKind::kAllReduce, 2, {300, 302}, {300, 302});
  expect(OpKind::kReduce, 2, {100, 101}, {300, 302});
  expect(OpKind::kAllGather, 2, {0, 1, 10, 11}, {0, 1, 10, 11});
  expect(OpKind::kGather, 2, {100, 101, 102, 103}, {0, 1, 10, 11});
  expect(OpKind::kScatter, 4, {10, 11}, {12, 13});
  expect(OpKind::kReduceScatter, 4, {10, 12}, {14, 16});
  expect(OpKind::kAllToAll, 4, {0, 1, 10, 11}, {2, 3, 12, 13});
}

absl::StatusOr<Numbers> GatherUnevenParts(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  Numbers input(rank.index() == 0 ? 1 : 3, rank.index() + 7);
  Numbers output(4);
  TANDEM_RETURN_IF_ERROR(
      group
          .Issue({.kind = OpKind::kAllGather,
                  .input = {Tensor::Borrow(absl::MakeSpan(input))},
                  .output = PartsOf(output, {1, 3}),
                  .output_counts = {1, 3}})
          .Wait());
  return output;
}

TEST(GeneralFormTest, TakesCounts) {
  EXPECT_THAT(RunRanks(2, GatherUnevenParts),
              ::testing::Each(IsOkAndHolds(Numbers{7, 8, 8, 8})));
}

// Returns the errors of four bad calls, and the status of a barrier after them.
absl::StatusOr<std::vector<absl::Status>> IssueBadCalls(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  Numbers values(2);
  const std::vector<Tensor> list = PartsOf(values, {1, 1});
  return std::vector{
      group.Issue({.kind = OpKind::kSend}).Wait(),
      group.Issue({.kind = OpKind::kAllGather, .input = list}).Wait(),
      group.Issue({.timeout = absl::ZeroDuration()}).Wait(),
      group.SetTimeout(absl::Seconds(-1)), group.Barrier().Wait()};
}

TEST(GeneralFormTest, RefusesBadCallsAndKeepsTheGroup) {
  constexpr auto kCode = absl::StatusCode::kInvalidArgument;
  EXPECT_THAT(RunRanks(2, IssueBadCalls),
              ::testing::Each(IsOkAndHolds(::testing::ElementsAre(
                  FailsWith(kCode, "not a collective"),
                  FailsWith(kCode, "2 times the elements of 2 tensors"),
                  FailsWith(kCode, "must be positive"),
                  FailsWith(kCode, "must be positive"), IsOk()))));
}

absl::Status RefuseOnRankOne(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  return group
      .Issue({.kind = rank.index() == 1 ? OpKind::kRefused : OpKind::kBarrier})
      .Wait();
}

TEST(GeneralFormTest, ARefusalOnOneRankFailsAll) {
  EXPECT_THAT(RunRanks(2, RefuseOnRankOne),
              ::testing::Each(
                  FailsWith(absl::StatusCode::kFailedPrecondition, "rank 1")));
}

// Rank 0 issues a barrier that rank 1 never joins, with a short timeout that is
// the call's own or, if `for_the_group`, the group's.
absl::Status TimeOutAlone(const Rank& rank, bool for_the_group) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  if (rank.index() == 1) return rank.Await("never");
  const absl::Duration timeout = absl::Milliseconds(30);
  if (!for_the_group) return group.Issue({.timeout = timeout}).Wait();
  TANDEM_RETURN_IF_ERROR(group.SetTimeout(timeout));
  return group.Barrier().Wait();
}

TEST(GeneralFormTest, AShorterTimeoutNamesTheMissingRank) {
  for (const bool for_the_group : {false, true}) {
    const absl::Status status =
        Ranks(2, TimeOutAlone, for_the_group).outcome(0);
    EXPECT_THAT(status, FailsWith(absl::StatusCode::kDeadlineExceeded,
                                  "gave up after 30ms"));
    EXPECT_THAT(c10d::RanksAtFault(status), ::testing::ElementsAre(1));
  }
}

// Rank 0 closes with a receive pending, for which rank 1 sends nothing. Rank 1
// awaits a message too.
absl::Status CloseWithAPendingReceive(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  Numbers values(1);
  const Future<> received =
      group.Recv(Tensor::Borrow(absl::MakeSpan(values)), 1 - rank.index());
  return rank.index() == 0 ? group.CloseOrAbort(absl::Milliseconds(10))
                           : received.Wait();
}

TEST(GeneralFormTest, CloseOrAbortEndsPendingWorkOnAllRanks) {
  EXPECT_THAT(RunRanks(2, CloseWithAPendingReceive),
              ::testing::Each(FailsWith(absl::StatusCode::kCancelled,
                                        "work still pending")));
}

absl::Status CloseWithABarrierThatEnds(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  if (rank.index() == 1) TANDEM_RETURN_IF_ERROR(rank.Await("issued"));
  const Future<> barrier = group.Barrier();
  rank.Open("issued");
  TANDEM_RETURN_IF_ERROR(group.CloseOrAbort(kPatience));
  return barrier.Wait();
}

TEST(GeneralFormTest, CloseOrAbortLetsWorkFinishInTheGracePeriod) {
  EXPECT_THAT(RunRanks(2, CloseWithABarrierThatEnds), ::testing::Each(IsOk()));
}

// The group's timeout is too long for the test to wait for.
absl::Status CloseTheStoreOnAStuckRank(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group,
                          c10d::InitProcessGroup({.timeout = 10 * kPatience}));
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  if (rank.index() == 0) return group.CloseOrAbort(absl::ZeroDuration());
  return rank.Await("rank 0 has ended");
}

TEST(GeneralFormTest, CloseOrAbortDoesNotKeepTheStoreForAStuckRank) {
  RanksOptions options(2);
  options.rank_zero_hosts = true;
  Ranks ranks(options, CloseTheStoreOnAStuckRank);
  EXPECT_OK(ranks.outcome(0));
  ranks.Open("rank 0 has ended");
  EXPECT_OK(ranks.outcome(1));
}

absl::StatusOr<std::string> ReadTheStoreHost(const Rank& rank) {
  std::string host;
  const auto factory = [&](c10d::BackendContext& context) {
    host = context.store_host().value_or("none");
    return c10d::ShmBackend()(context);
  };
  TANDEM_RETURN_IF_ERROR(
      rank.Join(
              {.store = rank.store(), .backend = factory, .store_host = "head"})
          .status());
  return host;
}

TEST(GeneralFormTest, TheHostOfAGivenStoreReachesTheBackend) {
  EXPECT_THAT(RunRanks(2, ReadTheStoreHost),
              ::testing::Each(IsOkAndHolds("head")));
}

}  // namespace
}  // namespace tandem::test
