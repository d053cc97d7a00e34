// Tests the command-line tools by running them as a user would: the launcher,
// the collective benchmark and the store server.

#include <poll.h>

#include <csignal>
#include <string>
#include <vector>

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
