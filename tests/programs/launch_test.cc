// Tests how the launcher starts, signals and stops the ranks of one host, by
// running it as a user would.

#include "tandem/c10d/launch.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/process/reserved_port.h"
#include "tandem/tests/harness/ranks.h"
#include "tandem/tests/programs/launch_support.h"

namespace tandem::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::UnorderedElementsAre;

// A script for ranks that print "up" and then never end by themselves.
constexpr char kForever[] = "echo up; exec sleep infinity";

// Waits until both ranks have printed "up". Returns their pids, each with a
// descriptor that becomes readable when that process ends.
std::map<pid_t, Fd> AwaitTwoRanks(Command& launcher) {
  EXPECT_TRUE(launcher.ReadUntil("[rank 0] up") &&
              launcher.ReadUntil("[rank 1] up"));
  std::map<pid_t, Fd> ranks = launcher.Children();
  EXPECT_EQ(ranks.size(), 2);
  return ranks;
}

// Expects each of the processes that AwaitTwoRanks returned to end in time.
void ExpectAllEnd(const std::map<pid_t, Fd>& processes) {
  for (const auto& [pid, exit] : processes) {
    EXPECT_OK(AwaitReady(exit.get(), POLLIN, Deadline::After(kPatience)))
        << pid;
  }
}

// Returns a script that runs `script` in a child of the rank's shell, as a
// wrapper runs a trainer. `script` must have no single quote.
std::string InWrapper(const std::string& script) {
  return "sh -c '" + script + "'; echo done";
}

// A script that ignores SIGTERM and prints "up". At SIGUSR1 it prints "saved"
// and exits. It stands for a trainer whose checkpoint takes as long as the test
// chooses.
constexpr char kSlowToSave[] =
    R"(trap "" TERM USR1; sleep infinity &
       trap "echo saved; kill -9 $!; exit 0" USR1; echo up; wait)";

TEST(LaunchTest, GivesRanksTheirPlaceAndPrefixesEveryLine) {
  const auto ending =
      Command(LaunchCommand(
                  "echo $RANK/$WORLD_SIZE $MASTER_ADDR; printf 'no end' >&2"))
          .Finish();
  EXPECT_EQ(ending.code, 0);
  const std::vector<std::string> lines =
      absl::StrSplit(ending.output, '\n', absl::SkipEmpty());
  EXPECT_THAT(lines, UnorderedElementsAre(
                         "[rank 0] 0/2 127.0.0.1", "[rank 1] 1/2 127.0.0.1",
                         "[rank 0] no end", "[rank 1] no end"));
}

TEST(LaunchTest, FailedRankStopsTheRestAndIsNamed) {
  EXPECT_THAT(
      Command(LaunchCommand("[ $RANK = 1 ] && exit 7; exec sleep infinity",
                            {"--ranks=3"}))
          .Finish(),
      FieldsAre(7,
                ContainsRegex("\nlaunch: rank 1 \\(pid [0-9]+\\) exited with "
                              "code 7; stopped the other ranks\n$")));
}

TEST(LaunchTest, RankThatIgnoresTheRequestToStopIsKilled) {
  Command launcher(LaunchCommand(std::string("trap '' TERM; ") + kForever,
                                 {"--grace=10ms"}));
  const auto ranks = AwaitTwoRanks(launcher);
  ASSERT_FALSE(ranks.empty());
  kill(ranks.begin()->first, SIGKILL);
  EXPECT_THAT(
      launcher.Finish(),
      FieldsAre(128 + SIGKILL, HasSubstr(std::to_string(ranks.begin()->first) +
                                         ") was killed by SIGKILL")));
  ExpectAllEnd(ranks);
}

TEST(LaunchTest, KeepGoingSparesTheOthersAndSignalsAreForwarded) {
  Command launcher(LaunchCommand(
      "trap 'echo spared; exit' USR1; echo up; sleep infinity & wait",
      {"--keep_going"}));
  const auto ranks = AwaitTwoRanks(launcher);
  ASSERT_FALSE(ranks.empty());
  kill(ranks.begin()->first, SIGKILL);
  ASSERT_OK(AwaitReady(ranks.begin()->second.get(), POLLIN,
                       Deadline::After(kPatience)));
  launcher.process().Signal(SIGUSR1);
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(128 + SIGKILL,
                        AllOf(HasSubstr("spared"), Not(HasSubstr("stopped")))));
}

TEST(LaunchTest, NoRankOutlivesTheLauncher) {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    Command launcher(LaunchCommand(kForever));
    const auto ranks = AwaitTwoRanks(launcher);
    launcher.process().Signal(signal);
    const auto ending = launcher.Finish();
    EXPECT_EQ(ending.code, 128 + signal);
    EXPECT_EQ(ending.output.find("interrupted by " + SignalName(signal)) !=
                  std::string::npos,
              signal != SIGKILL);
    ExpectAllEnd(ranks);
  }
}

TEST(LaunchTest, ReaderThatStallsDoesNotKeepAFailureFromStoppingTheJob) {
  Command launcher(
      LaunchCommand("trap 'exec yes' USR1; echo up; sleep infinity & wait"));
  const auto ranks = AwaitTwoRanks(launcher);
  ASSERT_FALSE(ranks.empty());
  // The forwarded signal makes the ranks flood their output.
  launcher.process().Signal(SIGUSR1);
  ASSERT_TRUE(launcher.ReadUntil("] y\n"));
  // The test stops reading here, so the launcher's output pipe fills up.
  kill(ranks.begin()->first, SIGKILL);
  ExpectAllEnd(ranks);
  EXPECT_EQ(launcher.Finish().code, 128 + SIGKILL);
}

TEST(LaunchTest, WholeProcessGroupGetsTheGrace) {
  // This process adopts the orphans and leaves them as zombies, as the init of
  // a container may. The launcher must not wait for those.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const absl::Cleanup restore = [] { prctl(PR_SET_CHILD_SUBREAPER, 0); };
  Command launcher(LaunchCommand(InWrapper(kSlowToSave), {"--grace=1h"}));
  const auto wrappers = AwaitTwoRanks(launcher);
  launcher.process().Signal(SIGTERM);
  ExpectAllEnd(wrappers);
  // The wrappers stay unreaped, so that their ids cannot be reused.
  EXPECT_EQ(launcher.Children().size(), 2);
  launcher.process().Signal(SIGUSR1);
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(128 + SIGTERM, AllOf(HasSubstr("[rank 0] saved\n"),
                                             HasSubstr("[rank 1] saved\n"))));
}

TEST(LaunchTest, FailureGivesEveryProcessGroupTheGrace) {
  Command launcher(LaunchCommand(InWrapper(kSlowToSave), {"--grace=1h"}));
  const auto wrappers = AwaitTwoRanks(launcher);
  ASSERT_FALSE(wrappers.empty());
  kill(wrappers.begin()->first, SIGKILL);
  ExpectAllEnd(wrappers);
  launcher.process().Signal(SIGUSR1);
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(128 + SIGKILL, AllOf(HasSubstr("[rank 0] saved\n"),
                                             HasSubstr("[rank 1] saved\n"))));
}

TEST(LaunchTest, ProcessGroupIsKilledAfterTheGraceOrAtASecondSignal) {
  for (const bool second_signal : {false, true}) {
    // Every process of the job inherits descriptor 3, so Finish sees the end of
    // the output only when all have ended.
    Command launcher(
        Under({"sh", "-c", R"(exec "$@" 3>&1)", "sh"},
              LaunchCommand(InWrapper(kSlowToSave),
                            {second_signal ? "--grace=1h" : "--grace=10ms"})));
    const auto wrappers = AwaitTwoRanks(launcher);
    launcher.process().Signal(SIGTERM);
    ExpectAllEnd(wrappers);
    if (second_signal) launcher.process().Signal(SIGINT);
    EXPECT_THAT(launcher.Finish(),
                FieldsAre(128 + SIGTERM, Not(HasSubstr("saved"))));
  }
}

// Ctrl-C also ends the `tee` of `launch | tee`, and a terminal that closes
// sends SIGHUP twice.
TEST(LaunchTest, LosingTheOutputDoesNotShortenTheGrace) {
  for (const int signal : {SIGHUP, SIGPIPE}) {
    Command launcher(
        Under({"env", "--default-signal=HUP"},
              LaunchCommand(R"(trap "" TERM USR1 USR2; sleep infinity &
                               trap "echo saving" TERM; trap "echo alive" USR2
                               trap "echo saved; kill -9 $!; exit" USR1
                               echo up; while :; do wait; done)",
                            {"--ranks=1", "--grace=1h"})));
    ASSERT_TRUE(launcher.ReadUntil("up\n"));
    launcher.process().Signal(SIGTERM);
    ASSERT_TRUE(launcher.ReadUntil("saving\n"));
    launcher.process().Signal(signal);
    // The answer to SIGUSR2 shows that the launcher has read both signals.
    launcher.process().Signal(SIGUSR2);
    ASSERT_TRUE(launcher.ReadUntil("alive\n"));
    launcher.process().Signal(SIGUSR1);
    EXPECT_THAT(launcher.Finish(),
                FieldsAre(128 + SIGTERM, HasSubstr("saved\n")));
  }
}

TEST(LaunchTest, ChildrenThatARankLeavesBehindAreToldToStop) {
  const Fifo ready("ready");
  const std::string child =
      R"(sleep infinity & trap "echo stopped; kill -9 $! 2>&-; exit 9" TERM;
         echo >)" +
      ready.path() + "; wait";
  EXPECT_THAT(Command(LaunchCommand("sh -c '" + child + "' & " + ready.Await(),
                                    {"--ranks=1", "--grace=1h"}))
                  .Finish(),
              FieldsAre(0, HasSubstr("[rank 0] stopped\n")));
}

TEST(LaunchTest, ReportsTheTrueResultIfItInheritsAnIgnoredSigchld) {
  for (const int code : {0, 7}) {
    EXPECT_EQ(Command(Under({"env", "--ignore-signal=CHLD"},
                            LaunchCommand("exit " + std::to_string(code))))
                  .Finish()
                  .code,
              code);
  }
}

TEST(LaunchTest, RanksInheritNoIgnoredOrBlockedSignalButNohups) {
  Command launcher({"env", "--ignore-signal=HUP,USR1,USR2,ALRM,TSTP,CHLD",
                    "--block-signal", kLaunch, "--ranks=1", "--", "grep", "-E",
                    "^Sig(Blk|Ign)", "/proc/self/status"});
  // The two bits are SIGHUP, and SIGTTOU, which every rank ignores. The C
  // library keeps the two signals after 31 to itself.
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(0, ContainsRegex("SigBlk:\t0+\n.*"
                                         "SigIgn:\t0+[01][08]0200001\n")));
}

TEST(LaunchTest, NohupKeepsTheJobRunning) {
  Command launcher(
      Under({"env", "--ignore-signal=HUP"}, LaunchCommand(kSlowToSave)));
  AwaitTwoRanks(launcher);
  launcher.process().Signal(SIGHUP);
  launcher.process().Signal(SIGUSR1);
  EXPECT_EQ(launcher.Finish().code, 0);
}

TEST(LaunchTest, ReplacesTheVariablesOfAnOuterJob) {
  Command launcher(
      LaunchCommand("echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR "
                    "$GROUP_RANK $ROLE_WORLD_SIZE; [ $MASTER_PORT != 0 ]",
                    {"--ranks=1"}),
      {{"RANK", "5"},
       {"LOCAL_RANK", "5"},
       {"WORLD_SIZE", "8"},
       {"MASTER_ADDR", "stale"},
       {"MASTER_PORT", "0"},
       {"GROUP_RANK", "3"},
       {"ROLE_WORLD_SIZE", "8"}});
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(0, "[rank 0] 0 0 1 127.0.0.1 0 1\n"));
}

TEST(LaunchTest, AsksNcclToOrderItsLaunchesUnlessToldOtherwise) {
  const auto command =
      LaunchCommand("echo $NCCL_LAUNCH_ORDER_IMPLICIT", {"--ranks=1"});
  EXPECT_THAT(Command(command).Finish(), FieldsAre(0, "[rank 0] 1\n"));
  EXPECT_THAT(Command(command, {{"NCCL_LAUNCH_ORDER_IMPLICIT", "0"}}).Finish(),
              FieldsAre(0, "[rank 0] 0\n"));
}

// Launches failing ranks from a process that has its children reaped for it:
// by the kernel if `by_kernel`, and otherwise by a handler. Expects Launch to
// restore that.
absl::Status LaunchWhileChildrenAreReaped(const Rank& /*rank*/,
                                          bool by_kernel) {
  struct sigaction before = {};
  before.sa_flags = by_kernel ? SA_NOCLDWAIT : SA_RESTART;
  before.sa_handler = by_kernel ? SIG_DFL : +[](int) {
    const int saved = errno;
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
    errno = saved;
  };
  sigaction(SIGCHLD, &before, nullptr);
  absl::Status status = c10d::Launch({.command = {"sh", "-c", "exit 7"}});
  struct sigaction after = {};
  sigaction(SIGCHLD, nullptr, &after);
  EXPECT_EQ(after.sa_handler, before.sa_handler);
  EXPECT_EQ(after.sa_flags & before.sa_flags, before.sa_flags);
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  EXPECT_EQ(sigismember(&blocked, SIGTERM), 0);
  return status;
}

TEST(LaunchTest, CallersHandlingOfChildrenIsSuspendedAndRestored) {
  for (const bool by_kernel : {true, false}) {
    EXPECT_THAT(
        RunRanks(1, LaunchWhileChildrenAreReaped, by_kernel),
        Each(FailsWith(absl::StatusCode::kUnavailable, "exited with code 7")));
  }
}

TEST(LaunchTest, BadInputGetsOneClearMessage) {
  // Matches exit code 1, with exactly one line of output that has `pattern`.
  const auto refused = [](const char* pattern) {
    return FieldsAre(1, ::testing::MatchesRegex(
                            absl::StrFormat("[^\n]*%s[^\n]*\n", pattern)));
  };
  const ReservedPort port;
  port.Listen();
  EXPECT_THAT(Command(LaunchCommand(
                          "true", {"--port=" + std::to_string(port.number())}))
                  .Finish(),
              refused("port is taken"));
  EXPECT_THAT(Command(LaunchCommand("true", {"--ranks=0"})).Finish(),
              refused("from 1 to 1024, not 0"));
  EXPECT_THAT(Command(LaunchCommand("true", {"--rank=2"})).Finish(),
              refused("Unknown command line flag 'rank'"));
  EXPECT_THAT(Command({kLaunch, "--", "no-such-program"}).Finish(),
              refused("cannot run no-such-program: No such file"));
  EXPECT_THAT(Command({kLaunch, "true"}).Finish(),
              refused("unexpected argument \"true\""));
  EXPECT_THAT(Command({kLaunch}).Finish(), refused("name a program"));
  EXPECT_THAT(Command({kLaunch, "--help"}).Finish(),
              FieldsAre(0, HasSubstr("--keep_going")));
}

}  // namespace
}  // namespace tandem::test
