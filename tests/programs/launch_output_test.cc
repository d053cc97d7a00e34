// Tests how the launcher relays the ranks' output.

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "tandem/c10d/launch.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/ranks.h"
#include "tandem/tests/programs/launch_support.h"

namespace tandem::test {
namespace {

using ::testing::FieldsAre;
using ::testing::HasSubstr;

TEST(LaunchTest, LosesNoOutputOfARankThatExitsAtOnce) {
  const auto ending =
      Command(LaunchCommand("seq 50000", {"--ranks=1"})).Finish();
  EXPECT_EQ(std::count(ending.output.begin(), ending.output.end(), '\n'),
            50'000);
  EXPECT_THAT(ending.output, ::testing::EndsWith("\n[rank 0] 50000\n"));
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
  // The summary and the error take 13 lines.
  EXPECT_EQ(std::ranges::count(ending.output, '\n'), 20'013);
  EXPECT_THAT(ending.output, ::testing::EndsWith("exited with code 3\n"));
}

}  // namespace
}  // namespace tandem::test
