// Tests --replace and the summary, on one host.

#include <csignal>
#include <filesystem>
#include <optional>
#include <string>

#include "tandem/c10d/launch.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/programs/launch_support.h"

namespace tandem::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

TEST(ReplaceTest, ReplacementJoinsOnlyOnceTheFirstGroupHasFormed) {
  Command launcher(LaunchCommand(kWorker, {"--replace=3"}),
                   {{"TANDEM_JOIN", "1"}});
  const Worker survivor(launcher, 0);
  Worker(launcher, 1).Fail();
  const Worker ordinary(launcher, 2);
  EXPECT_FALSE(survivor.joins() || ordinary.joins());
  ordinary.BecomeMember();
  ordinary.Kill();
  const Worker joiner(launcher, 3);
  EXPECT_TRUE(joiner.joins());
  joiner.Kill();
  const Worker last(launcher, 4);
  EXPECT_EQ(last.Variables({"RANK", "LOCAL_RANK", "WORLD_SIZE", "TANDEM_JOIN",
                            "TANDEM_REPLACES_RANKS"}),
            "1 1 2 1 1");
  // The last replacement is still waiting, so the launcher stops it.
  survivor.Succeed();
  EXPECT_THAT(
      launcher.Finish(),
      FieldsAre(0,
                ContainsRegex(
                    "SIGKILL; started replacement 3 of at most 3\n.*"
                    "launch: first failure: rank 1 \\(pid [0-9]+\\) on [^ ]+ "
                    "exited with code 3\n"
                    "launch: its last lines:\n"
                    "launch:   \\| up 1\n"
                    "launch:   \\| giving up\n"
                    "launch: ranks replaced: 3\n$")));
}

TEST(ReplaceTest, VariablesOfAnOuterJobDoNotReachTheRanks) {
  EXPECT_THAT(
      Command(LaunchCommand(
                  "echo :$TANDEM_JOIN$TANDEM_REPLACES_RANKS$TANDEM_MEMBER_KEY:",
                  {"--ranks=1"}),
              {{"TANDEM_JOIN", "1"},
               {"TANDEM_REPLACES_RANKS", "1"},
               {"TANDEM_MEMBER_KEY", "key"}})
          .Finish(),
      FieldsAre(0, "[rank 0] ::\n"));
}

// A job of two members, of which rank 1 has been killed and has a replacement
// that is waiting.
struct JobWithJoiner {
  explicit JobWithJoiner(std::vector<std::string> flags)
      : launcher(LaunchCommand(kWorker, std::move(flags))),
        member(launcher, 0) {
    const Worker lost(launcher, 1);
    member.BecomeMember();
    lost.BecomeMember();
    lost.Kill();
    joiner.emplace(launcher, 2);
  }

  Command launcher;
  Worker member;
  std::optional<Worker> joiner;
};

TEST(ReplaceTest, FailureBeyondTheBudgetStopsTheJob) {
  JobWithJoiner job({"--replace=1"});
  job.joiner->Fail();
  EXPECT_THAT(
      job.launcher.Finish(),
      FieldsAre(
          3, ContainsRegex("first failure: [^\n]*SIGKILL\n.*\nlaunch: rank 1 "
                           "[^\n]* code 3; stopped the other ranks\n$")));
}

TEST(ReplaceTest, JobWithNoMemberLeftFailsWithItsFirstFailure) {
  JobWithJoiner job({"--replace=5"});
  job.member.Fail();
  EXPECT_THAT(
      job.launcher.Finish(),
      FieldsAre(128 + SIGKILL,
                ContainsRegex("ranks replaced: 1\nlaunch: rank 1 [^\n]* "
                              "SIGKILL; no member of the job is left")));
}

TEST(ReplaceTest, AdmittedReplacementOutlivesTheMemberThatFinishes) {
  JobWithJoiner job({"--replace=5"});
  job.joiner->BecomeMember();
  const auto store = job.member.ConnectToStore();
  job.member.Succeed();
  AwaitDeletion(*store, job.member.key());
  // In a finishing job, an exit code is a failure despite the budget.
  job.joiner->Fail();
  EXPECT_THAT(job.launcher.Finish(),
              FieldsAre(3, HasSubstr("ranks replaced: 1\n")));
}

TEST(ReplaceTest, MemberThatIsKilledInAFinishingJobFailsIt) {
  Command launcher(LaunchCommand(kWorker, {"--replace=1"}));
  const Worker first(launcher, 0);
  const Worker second(launcher, 1);
  first.Succeed();
  second.Kill();
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(128 + SIGKILL,
                        ContainsRegex("SIGKILL\n.*ranks replaced: 0\n")));
}

TEST(ReplaceTest, MaxKilledDoesNotExcuseAMemberOfAFinishingJob) {
  // Rank 0 dies once the launcher has reaped rank 1, which has succeeded.
  const Fifo pid("pid");
  const std::string script = absl::StrFormat(
      "[ $RANK = 0 ] || { echo $$ >%s; exit; }; read pid <%s; "
      "while kill -0 $pid 2>/dev/null; do :; done; kill -9 $$",
      pid.path(), pid.path());
  EXPECT_THAT(c10d::Launch({.command = {"sh", "-c", script},
                            .keep_going = true,
                            .max_killed = 1,
                            .replace = 1}),
              FailsWith(absl::StatusCode::kUnavailable,
                        "rank 0 .* was killed by SIGKILL"));
}

TEST(ReplaceTest, RankThatIsLeftOutIsKilledAndReplaced) {
  Command launcher(LaunchCommand(kWorker, {"--replace=1"}));
  const Worker member(launcher, 0);
  const Worker hung(launcher, 1);
  member.BecomeMember();
  hung.LeaveOut();
  ASSERT_TRUE(launcher.ReadUntil("the job left out rank 1 "));
  EXPECT_TRUE(Worker(launcher, 2).joins());
  member.Succeed();
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(0, HasSubstr("was left out by the job and was killed "
                                     "by SIGKILL; started replacement 1")));
}

TEST(ReplaceTest, EndOfALeftOutRankDoesNotFailAFinishingJob) {
  for (const bool exits_by_itself : {true, false}) {
    Command launcher(LaunchCommand(kWorker, {"--replace=1"}));
    const Worker member(launcher, 0);
    const Worker hung(launcher, 1);
    const auto store = member.ConnectToStore();
    member.BecomeMember();
    hung.BecomeMember();
    member.Succeed();
    AwaitDeletion(*store, member.key());
    // The launcher may exit, with its store, before it replies.
    store->Set(hung.key(), "out").IgnoreError();
    if (exits_by_itself) hung.Fail();
    EXPECT_THAT(launcher.Finish(),
                FieldsAre(0, ::testing::Not(HasSubstr("first failure"))));
  }
}

TEST(ReplaceTest, RestartsBeforeTheFirstGroupAreChargedAsRounds) {
  Command launcher(LaunchCommand(kWorker, {"--ranks=3", "--replace=2"}));
  for (int serial = 0; serial < 3; ++serial) {
    Worker(launcher, serial).Fail();
    EXPECT_FALSE(Worker(launcher, serial + 3).joins());
  }
  // The round has cost one replacement, so exactly one is left.
  const Worker member(launcher, 3);
  member.BecomeMember();
  member.Kill();
  Worker(launcher, 6).Fail();
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(3, HasSubstr("SIGKILL; started replacement 2 of")));
}

TEST(ReplaceTest, EveryReplacementJoinsOnceAnyMemberKeyWasSeen) {
  Command launcher(LaunchCommand(kWorker, {"--ranks=3", "--replace=2"}));
  const Worker first(launcher, 0);
  const Worker without_key(launcher, 1);
  const auto store = first.ConnectToStore();
  first.BecomeMember();
  first.Kill();
  AwaitDeletion(*store, first.key());
  without_key.Kill();
  EXPECT_TRUE(Worker(launcher, 4).joins());
}

TEST(ReplaceTest, KeysAndDescriptorsDoNotGrowWithReplacements) {
  // Rank 1 fails at once, except for processes 1 and 101.
  Command launcher(LaunchCommand(
      std::string(
          "case $TANDEM_MEMBER_KEY in */0|*/1|*/101) ;; *) exit 1; esac") +
          kWorker,
      {"--replace=100"}));
  const Worker survivor(launcher, 0);
  const Worker first(launcher, 1);
  const auto store = survivor.ConnectToStore();
  const auto count_descriptors = [&launcher] {
    return std::distance(std::filesystem::directory_iterator(absl::StrFormat(
                             "/proc/%d/fd", launcher.process().pid())),
                         {});
  };
  const int64_t keys = store->NumKeys().value();
  const auto descriptors = count_descriptors();
  ASSERT_OK(store->Set(first.key(), "1"));
  first.Kill();
  const Worker last(launcher, 101);
  AwaitDeletion(*store, first.key());
  EXPECT_EQ(store->NumKeys().value(), keys);
  // The launcher may not yet have closed those of the last few that failed.
  EXPECT_LE(count_descriptors(), descriptors + 10);
  survivor.Succeed();
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(0, HasSubstr("ranks replaced: 100\n")));
}

TEST(SummaryTest, LastLinesAreFewShortAndText) {
  const auto ending =
      Command(LaunchCommand(R"(seq 100000; printf '%05000d\n1/2\r2/2\r\n' 0
                               printf '\033[1m \377 \303\251 no end'; exit 1)",
                            {"--ranks=1"}))
          .Finish();
  EXPECT_THAT(
      ending.output.substr(ending.output.find("launch: its")),
      ContainsRegex("^launch: its last lines:\n"
                    "(launch:   \\| [0-9]{5,6}\n){7}"
                    "launch:   \\| 0{400}\\.\\.\\.\n"
                    "launch:   \\| 2/2\n"
                    "launch:   \\| \\\\x1b\\[1m \\\\xff \303\251 no end\n"
                    "launch: rank 0 "));
}

TEST(SummaryTest, OfRanksThatDieTogetherNamesTheOneThatWasKilled) {
  Command launcher(LaunchCommand(kWorker));
  const Worker exits(launcher, 0);
  const Worker killed(launcher, 1);
  launcher.process().Stop();
  exits.Fail();
  killed.Kill();
  launcher.process().Signal(SIGCONT);
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(128 + SIGKILL, HasSubstr("first failure: rank 1 ")));
}

}  // namespace
}  // namespace tandem::test
