// Tests the command-line tools by running them as a user would: the launcher,
// the collective benchmark and the store server.

#include "tandem/c10d/launch.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/process/reserved_port.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::UnorderedElementsAre;

constexpr char kLaunch[] = "tools/launch/launch";

// A script for ranks that print "up" and then never end by themselves.
constexpr char kForever[] = "echo up; exec sleep infinity";

// Returns the command that runs the launcher with `flags`, and the shell script
// `script` as each rank. There are two ranks by default.
std::vector<std::string> LaunchCommand(const std::string& script,
                                       std::vector<std::string> flags = {}) {
  flags.insert(flags.begin(), kLaunch);
  flags.insert(flags.end(), {"--", "sh", "-c", script});
  return flags;
}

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

// Returns `command` with the words of `wrapper` before it.
std::vector<std::string> Under(std::vector<std::string> wrapper,
                               const std::vector<std::string>& command) {
  wrapper.insert(wrapper.end(), command.begin(), command.end());
  return wrapper;
}

// A script that ignores SIGTERM and prints "up". At SIGUSR1 it prints "saved"
// and exits. It stands for a trainer whose checkpoint takes as long as the test
// chooses.
constexpr char kSlowToSave[] =
    R"(trap "" TERM USR1; sleep infinity &
       trap "echo saved; kill -9 $!; exit 0" USR1; echo up; wait)";

// A named pipe that serves as a latch for a shell script.
class Fifo {
 public:
  explicit Fifo(const std::string& name)
      : path_(
            absl::StrFormat("%s/%s.%d", ::testing::TempDir(), name, getpid())) {
    EXPECT_EQ(mkfifo(path_.c_str(), 0600), 0);
  }
  ~Fifo() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

  // Returns a shell command that blocks until Release is called.
  std::string Await() const { return "read line <" + path_ + "; "; }

  // Lets one Await return, whether or not it has begun.
  void Release() {
    if (!fd_.is_open()) fd_ = Fd(open(path_.c_str(), O_RDWR | O_CLOEXEC));
    EXPECT_OK(WriteAll(fd_.get(), "\n"));
  }

 private:
  std::string path_;
  Fd fd_;
};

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

TEST(LaunchTest, LosesNoOutputOfARankThatExitsAtOnce) {
  const auto ending =
      Command(LaunchCommand("seq 50000", {"--ranks=1"})).Finish();
  EXPECT_EQ(std::count(ending.output.begin(), ending.output.end(), '\n'),
            50'000);
  EXPECT_THAT(ending.output, ::testing::EndsWith("\n[rank 0] 50000\n"));
}

TEST(LaunchTest, FailedRankStopsTheRestAndIsNamed) {
  EXPECT_THAT(
      Command(LaunchCommand("[ $RANK = 1 ] && exit 7; exec sleep infinity",
                            {"--ranks=3"}))
          .Finish(),
      FieldsAre(7, ContainsRegex("^launch: rank 1 \\(pid [0-9]+\\) exited with "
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

TEST(LaunchTest, LinesThatARankPrintedWithStdioSurviveItsDeath) {
  // `cut` prints its standard input with stdio, and then opens the named pipe.
  const Fifo printed("printed");
  EXPECT_THAT(
      Command(LaunchCommand(
                  absl::StrFormat(
                      "echo step 1 | cut -c1- - %s & exec 3>%s; kill -9 0",
                      printed.path(), printed.path()),
                  {"--ranks=1"}))
          .Finish(),
      FieldsAre(128 + SIGKILL, HasSubstr("[rank 0] step 1\n")));
}

TEST(LaunchTest, StandardOutputIsARawTerminalThatIsToldItLeadsToAFile) {
  Command launcher(
      Under({"env", "-u", "NO_COLOR", "-u", "FORCE_COLOR", "-u",
             "CLICOLOR_FORCE", "TERM=xterm", "PAGER=less"},
            LaunchCommand(R"([ -t 1 ] && [ ! -t 2 ] && stty size <&1
                             echo $TERM $NO_COLOR $PAGER
                             printf 'a\tb\003\004\023\377\n')",
                          {"--ranks=1"})));
  EXPECT_THAT(launcher.Finish(), FieldsAre(0,
                                           "[rank 0] 24 80\n"
                                           "[rank 0] dumb 1 cat\n"
                                           "[rank 0] a\tb\003\004\023\377\n"));
}

TEST(LaunchTest, RankOnATerminalGetsItsTypeAndTheWidthBesideThePrefix) {
  const Fd terminal(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  ASSERT_EQ(unlockpt(terminal.get()), 0);
  const winsize size = {.ws_row = 50, .ws_col = 109};
  ASSERT_EQ(ioctl(terminal.get(), TIOCSWINSZ, &size), 0);
  // Only the launcher's standard error comes to the test.
  Command launcher(
      Under({"sh", "-c", R"(exec "$@" >$0)", ptsname(terminal.get())},
            LaunchCommand("stty size <&1 >&2; echo $TERM >&2; echo apart",
                          {"--ranks=1"})),
      {{"TERM", "xterm"}});
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(0, "[rank 0] 50 100\n[rank 0] xterm\n"));
}

// Launches ranks that check that their output is a pipe, in a process that the
// kernel does not allow to unlock a pseudo-terminal.
absl::Status LaunchWithoutPseudoTerminals(const Rank& /*rank*/) {
  std::array<sock_filter, 6> rules = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TIOCSPTLCK, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter = {rules.size(), rules.data()};
  EXPECT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  EXPECT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
  return c10d::Launch({.command = {"sh", "-c", "[ -p /dev/stdout ]"}});
}

TEST(LaunchTest, UsesAPipeIfThereIsNoPseudoTerminal) {
  EXPECT_OK(RunRanks(1, LaunchWithoutPseudoTerminals)[0]);
}

TEST(LaunchTest, ProgressBarIsShownAsItGoes) {
  Fifo next("next");
  Command launcher(LaunchCommand(R"(printf '1/3\r'; )" + next.Await() +
                                     R"(printf '\n2/3\r3/3'; )" + next.Await() +
                                     R"(printf ' done\r\n\r\nend\r')",
                                 {"--ranks=1"}));
  ASSERT_TRUE(launcher.ReadUntil("1/3\r"));
  next.Release();
  // Many bars print the carriage return first, and nothing after their text.
  ASSERT_TRUE(launcher.ReadUntil("3/3"));
  next.Release();
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(0,
                        "[rank 0] 1/3\r\n[rank 0] 2/3\r[rank 0] 3/3 done\r\n"
                        "[rank 0] \r\n[rank 0] end\r\n"));
}

TEST(LaunchTest, ProgressBarNeverSharesALineWithAnotherRank) {
  Fifo first("first");
  Fifo second("second");
  Command launcher(LaunchCommand(R"(if [ $RANK = 0 ]; then printf 'bar\r'; )" +
                                 first.Await() + R"(printf '\nend\n'; else )" +
                                 second.Await() + "echo warning >&2; fi"));
  ASSERT_TRUE(launcher.ReadUntil("bar\r"));
  second.Release();
  ASSERT_TRUE(launcher.ReadUntil("warning\n"));
  first.Release();
  EXPECT_THAT(launcher.Finish(),
              FieldsAre(0, "[rank 0] bar\r\n[rank 1] warning\n[rank 0] end\n"));
}

TEST(LaunchTest, ShortLineDoesNotSplitALongOneOfTheOtherStream) {
  // The test reads nothing until the rank has printed all. The long lines fill
  // the launcher's output, which then stalls in the middle of one.
  const Fifo printed("printed");
  Command launcher(LaunchCommand(R"(printf '%09000d\n' $(yes 0 | head -n 25) >&2
                       echo short; : >)" +
                                     printed.path(),
                                 {"--ranks=1"}));
  const Fd all_printed(open(printed.path().c_str(), O_RDONLY | O_CLOEXEC));
  const std::vector<std::string> lines =
      absl::StrSplit(launcher.Finish().output, '\n');
  EXPECT_EQ(std::ranges::count(lines, "[rank 0] " + std::string(9000, '0')),
            25);
  EXPECT_EQ(std::ranges::count(lines, "[rank 0] short"), 1);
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

// Launches ranks that write to both streams, from a process whose descriptors 0
// to 2 are closed. Expects them to be closed again afterwards.
absl::Status LaunchWithClosedDescriptors(const Rank& /*rank*/, bool prefix) {
  for (const int fd : {0, 1, 2}) close(fd);
  absl::Status status =
      c10d::Launch({.command = {"sh", "-c", "seq 1000 && seq 1000 >&2"},
                    .prefix_output = prefix});
  for (const int fd : {0, 1, 2}) EXPECT_EQ(fcntl(fd, F_GETFD), -1);
  return status;
}

TEST(LaunchTest, WorksWithClosedStandardDescriptors) {
  EXPECT_OK(RunRanks(1, LaunchWithClosedDescriptors, false)[0]);
  EXPECT_OK(RunRanks(1, LaunchWithClosedDescriptors, true)[0]);
}

// Launches ranks that share this process's nonblocking standard output, and
// fail if it is nonblocking for them, as their writes then could.
absl::Status LaunchWithNonblockingOutput(const Rank& /*rank*/) {
  fcntl(STDOUT_FILENO, F_SETFL, O_NONBLOCK);
  absl::Status status = c10d::Launch(
      {.command = {"grep", "-q", "^flags:.*[0-3]...$", "/proc/self/fdinfo/1"},
       .prefix_output = false});
  EXPECT_NE(fcntl(STDOUT_FILENO, F_GETFL) & O_NONBLOCK, 0);
  return status;
}

TEST(LaunchTest, RanksDoNotInheritANonblockingOutput) {
  EXPECT_OK(RunRanks(1, LaunchWithNonblockingOutput)[0]);
}

TEST(LaunchTest, LosesNothingOnANonblockingOutput) {
  // `dd` sets the flag on the pipe, which the launcher then inherits.
  const auto ending =
      Command(
          Under({"sh", "-c",
                 R"(dd oflag=nonblock count=0 status=none; exec "$@")", "sh"},
                LaunchCommand("seq 20000; exit 3", {"--ranks=1"})))
          .Finish();
  EXPECT_EQ(std::ranges::count(ending.output, '\n'), 20'001);
  EXPECT_THAT(ending.output, ::testing::EndsWith("exited with code 3\n"));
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

TEST(CollectiveBenchTest, ChecksAndTimesEachOperation) {
  const auto bench = [](const std::string& name, const std::string& backend,
                        const std::string& size) {
    return Command({"tools/collective_bench/collective_bench",
                    "--collective=" + name, "--backend=" + backend,
                    "--sizes=" + size, "--samples=2"})
        .Finish();
  };
  // Matches success, with a heading for `backend` and a row of timings.
  const auto table = [](const std::string& backend) {
    return FieldsAre(0, ContainsRegex("on 2 ranks over " + backend +
                                      "\n.*\n +[0-9]+ +[0-9]+\\.[0-9]+ "));
  };
  for (const char* name :
       {"allreduce", "broadcast", "reduce", "allgather", "gather", "scatter",
        "reducescatter", "alltoall", "barrier", "send"}) {
    EXPECT_THAT(bench(name, "", "8"), table("shm"));
  }
  EXPECT_THAT(bench("alltoall", "gloo", "65536"), table("gloo"));
  EXPECT_THAT(bench("scan", "", "8"),
              FieldsAre(1, HasSubstr("there is no \"scan\"")));
}

TEST(CollectiveBenchTest, ProbeOverwritesNoFile) {
  EXPECT_THAT(Command({"tools/collective_bench/collective_bench",
                       "--probe=" + std::string(kLaunch)})
                  .Finish(),
              FieldsAre(1, HasSubstr("would be overwritten")));
}

TEST(StoreServerTest, ServesUntilItIsToldToStop) {
  constexpr char kServer[] = "tools/store_server/store_server";
  const ReservedPort port;
  const std::string flag = "--port=" + std::to_string(port.number());
  Command server({kServer, flag});
  ASSERT_TRUE(server.ReadUntil("serving a store at 127.0.0.1:"));
  EXPECT_THAT(c10d::TcpStore::Connect("127.0.0.1", port.number())
                  .value()
                  ->Add("key", 2),
              IsOkAndHolds(2));
  EXPECT_THAT(Command({kServer, flag}).Finish(),
              FieldsAre(1, HasSubstr("port is taken")));
  server.process().Signal(SIGTERM);
  EXPECT_EQ(server.Finish().code, 0);
}

}  // namespace
}  // namespace tandem::test
