// Uses what //tests/harness, its matchers and its fixture declared in release
// 0.1.0.

#include <cstdlib>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/tests/harness/codec.h"
#include "tandem/tests/harness/distributed.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

using test::DistributedTest;

// Returns the name of the default backend, and the number of ranks on it.
absl::StatusOr<std::string> DescribeGroup(const test::Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group,
                          rank.Join({.timeout = test::kPatience}));
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return std::string(group.backend_name()) + std::to_string(group.size());
}

TEST_P(DistributedTest, RunsAtTheSizeAndOnTheBackendOfItsParameter) {
  const test::RanksOptions& options = GetParam();
  for (const auto& outcome : test::RunRanks(options, DescribeGroup)) {
    EXPECT_EQ(outcome.value(), options.environment.at("TANDEM_BACKEND") +
                                   std::to_string(options.size));
  }
  // BUILD sets it through the macro's `env`.
  EXPECT_STREQ(std::getenv("OMP_NUM_THREADS"), "1");
}

TEST(HarnessTest, RankZeroMayHostTheStore) {
  test::RanksOptions options(2);
  options.rank_zero_hosts = true;
  EXPECT_EQ(test::RunRanks(options, DescribeGroup)[1].value(), "shm2");
}

// Waits for the named latch, and returns the status with the given index.
absl::Status AwaitLatch(const test::Rank& rank,
                        const std::tuple<std::string, int>& latch_and_index,
                        const std::vector<absl::Status>& statuses) {
  rank.Open("started");
  TANDEM_RETURN_IF_ERROR(rank.Await(std::get<0>(latch_and_index)));
  return statuses[std::get<1>(latch_and_index)];
}

TEST(HarnessTest, ControlsProcessesAndCarriesValues) {
  test::Ranks ranks(2, AwaitLatch, {"go", 1},
                    {absl::OkStatus(), DataLoss("a")});
  test::RankProcesses& processes = ranks;
  const test::Latches& latches = ranks;
  EXPECT_TRUE(Succeeds(latches.Await("started")));
  EXPECT_TRUE(processes.pid(0) != processes.pid(1));
  processes.Kill(1);
  processes.Stop(0);
  latches.Open("go");
  processes.Resume(0);
  EXPECT_TRUE(absl::IsInternal(ranks.outcome(1)));
  EXPECT_EQ(ranks.outcomes()[0], DataLoss("a"));

  const test::Rank rank(1, 2, latches.store());
  EXPECT_TRUE(rank.index() == 1 && rank.size() == 2 && rank.Await("go").ok());
}

// One rank that returns the text it is given, made from the protected members
// of RankProcesses.
class EchoRank final : public test::RankProcesses {
 public:
  explicit EchoRank(const std::string& text)
      : RankProcesses(1, kEcho, static_cast<AnyFunction>([] {}), text) {}

  std::string echo() {
    EXPECT_TRUE(store_ != nullptr);
    return AwaitResult(size() - 1).value();
  }

 private:
  static constexpr Trampoline kEcho = [](AnyFunction, const test::Rank&,
                                         std::string_view arguments) {
    return std::string(arguments);
  };
};

TEST(HarnessTest, RankProcessesCanBeDerivedFrom) {
  EXPECT_EQ(EchoRank("text").echo(), "text");
}

TEST(HarnessTest, Matchers) {
  const absl::StatusOr<int> number = 1;
  ASSERT_OK(test::StatusOf(number));
  EXPECT_OK(test::StatusOf(absl::OkStatus()));
  ASSERT_OK_AND_ASSIGN(const int value, number);
  EXPECT_THAT(number, test::IsOk());
  EXPECT_THAT(number, test::IsOkAndHolds(value));
  EXPECT_THAT(DataLoss("rank 1"),
              test::FailsWith(absl::StatusCode::kDataLoss, "rank [0-9]"));
}

}  // namespace
}  // namespace tandem::compatibility
