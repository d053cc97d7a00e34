// Tests the multi-process harness itself (tests/harness/ranks.h): passing
// arguments and results, reporting ranks that end badly, cleaning up processes,
// and showing the ranks' output.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string>
#include <tuple>
#include <vector>

#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Prints a line, and returns this rank's entry of `words` and whether it runs
// in a process other than `test`. Rank 2 returns an error instead.
absl::StatusOr<std::tuple<std::string, bool>> Greet(
    const Rank& rank, const std::vector<std::string>& words, pid_t test) {
  std::cout << "rank " << rank.index() << " was here\n";
  if (rank.index() == 2) return absl::NotFoundError("no word");
  return std::tuple(words[rank.index()], getpid() != test);
}

TEST(HarnessTest, ReturnsEachProcessesOutcome) {
  EXPECT_THAT(RunRanks(3, Greet, {"a", "b"}, getpid()),
              ElementsAre(IsOkAndHolds(FieldsAre("a", true)),
                          IsOkAndHolds(FieldsAre("b", true)),
                          FailsWith(StatusCode::kNotFound, "no word")));
}

// Rank 0 exits without a result, rank 1 fails an expectation, and rank 2 idles
// until the test kills it.
absl::Status EndBadly(const Rank& rank) {
  if (rank.index() == 0) _exit(0);
  if (rank.index() == 1) ADD_FAILURE();
  return rank.index() == 2 ? rank.Await("never") : absl::OkStatus();
}

TEST(HarnessTest, RankThatEndsBadlyIsAnError) {
  Ranks ranks(3, EndBadly);
  ranks.Kill(2);
  EXPECT_THAT(
      ranks.outcomes(),
      ElementsAre(
          FailsWith(StatusCode::kInternal, "rank 0 exited with code 0"),
          FailsWith(StatusCode::kInternal, "rank 1 exited with code 1"),
          FailsWith(StatusCode::kInternal, "rank 2 was killed by SIGKILL")));
}

TEST(HarnessTest, LeavesNoProcessBehindEvenIfStopped) {
  pid_t pid = 0;
  {
    Ranks ranks(1, +[](const Rank& rank) { return rank.Await("never"); });
    ranks.Stop(0);
    pid = ranks.pid(0);
  }
  EXPECT_EQ(kill(pid, 0), -1);
}

// Fails on purpose. ShowsRanksOutputOnlyOnFailure runs it in a child process.
TEST(HarnessTest, DISABLED_Fails) {
  EXPECT_OK(RunRanks(3, Greet, {"a", "b"}, getpid())[2]);
}

TEST(HarnessTest, ShowsRanksOutputOnlyOnFailure) {
  // Runs one test of this executable in a child process, which must not touch
  // the files through which this run reports to Bazel.
  const auto run = [](const std::string& test) {
    const std::map<std::string, std::string> no_reports = {
        {"XML_OUTPUT_FILE", "/dev/null"}, {"TEST_PREMATURE_EXIT_FILE", ""}};
    return Command({ThisProgram().value(), "--gtest_also_run_disabled_tests",
                    "--gtest_brief=1", "--gtest_filter=HarnessTest." + test},
                   no_reports)
        .Finish();
  };
  EXPECT_THAT(
      run("DISABLED_Fails"),
      FieldsAre(1, HasSubstr("output of rank 1 ----\nrank 1 was here")));
  EXPECT_THAT(run("ReturnsEachProcessesOutcome"),
              FieldsAre(0, Not(HasSubstr("was here"))));
}

}  // namespace
}  // namespace tandem::test
