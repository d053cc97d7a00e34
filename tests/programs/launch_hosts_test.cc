// Tests jobs of several launchers, which meet at a store_server on loopback.

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "tandem/c10d/launch/launch_record.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/process/reserved_port.h"
#include "tandem/tests/programs/launch_support.h"

namespace tandem::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// For the tests that wait for a launcher's silence to be noticed.
constexpr char kShortTimeout[] = "--heartbeat_timeout=1s";

class LaunchHostsTest : public ::testing::Test {
 protected:
  void SetUp() override { StartServer(); }

  // Starts a launcher of one worker in a job of two nodes, unless `flags` say
  // otherwise.
  Command Launcher(std::vector<std::string> flags = {}) const {
    flags.insert(flags.begin(),
                 {"--nodes=2", "--ranks=1", "--heartbeat_timeout=3s",
                  absl::StrFormat("--store=127.0.0.1:%d", port_.number())});
    return Command(LaunchCommand(kWorker, flags));
  }

  // Waits until `launcher` is on the list of nodes, ahead of any later one.
  static void AwaitArrival(Command& launcher) {
    ASSERT_TRUE(launcher.ReadUntil("launchers to meet at"));
  }

  // Two launchers, in their order of arrival, with one member each.
  struct Job {
    Job(const LaunchHostsTest& test, const std::vector<std::string>& flags)
        : a(test.Launcher(flags)),
          b((AwaitArrival(a), test.Launcher(flags))),
          on_a(a, 0),
          on_b(b, 0) {
      if (on_a.key().empty()) return;
      on_a.BecomeMember();
      on_b.BecomeMember();
    }

    Command a;
    Command b;
    Worker on_a;
    Worker on_b;
  };

  std::string StoreName() const {
    return absl::StrFormat("the store at 127.0.0.1:%d", port_.number());
  }

  // Kills the store server if there is one, and starts an empty one.
  void StartServer() {
    server_.emplace(
        std::vector<std::string>{"tools/store_server/store_server",
                                 "--port=" + std::to_string(port_.number())});
    ASSERT_TRUE(server_->ReadUntil("serving a store"));
  }

  const ReservedPort port_;
  std::optional<Command> server_;
};

TEST_F(LaunchHostsTest, NumbersNodesAndRanksAsTheyArrive) {
  Command a = Launcher({"--ranks=2"});
  AwaitArrival(a);
  Command b = Launcher();
  const std::vector<std::string> names = {"RANK",
                                          "WORLD_SIZE",
                                          "LOCAL_RANK",
                                          "LOCAL_WORLD_SIZE",
                                          "GROUP_RANK",
                                          "GROUP_WORLD_SIZE",
                                          "TORCHELASTIC_USE_AGENT_STORE"};
  const Worker second(a, 1);
  const Worker third(b, 0);
  EXPECT_EQ(second.Variables(names), "1 3 1 2 0 2 True");
  EXPECT_EQ(third.Variables(names), "2 3 0 1 1 2 True");
  third.Succeed();
  EXPECT_THAT(b.Finish(), FieldsAre(0, ::testing::EndsWith("[rank 2] up 0\n")));
  second.Succeed();
  Worker(a, 0).Succeed();
  EXPECT_EQ(a.Finish().code, 0);
}

TEST_F(LaunchHostsTest, FatalFailureStopsEveryHostAndTheStoreServesTheNextJob) {
  std::vector<int64_t> keys;
  for (int generation = 0; generation < 2; ++generation) {
    Job job(*this, {});
    job.on_b.Fail();
    for (Command* launcher : {&job.a, &job.b}) {
      EXPECT_THAT(
          launcher->Finish(),
          FieldsAre(3, ContainsRegex(
                           "first failure: rank 1 .*\\| giving up\n"
                           "launch: rank 1 \\(pid [0-9]+\\) on [^ ]+ exited "
                           "with code 3; stopped the other ranks\n$")));
    }
    keys.push_back(job.on_a.ConnectToStore()->NumKeys().value());
  }
  EXPECT_EQ(keys[0], keys[1]);
}

TEST_F(LaunchHostsTest, LaunchersThatDiedWhileWaitingAreLeftOut) {
  for (const int signal : {SIGINT, SIGKILL}) {
    Command launcher = Launcher();
    AwaitArrival(launcher);
    launcher.process().Signal(signal);
    EXPECT_EQ(launcher.Finish().code, 128 + signal);
  }
  const Job job(*this, {});
  EXPECT_EQ(job.on_a.Variables({"RANK", "WORLD_SIZE"}), "0 2");
  EXPECT_EQ(job.on_b.Variables({"RANK", "WORLD_SIZE"}), "1 2");
}

TEST_F(LaunchHostsTest, MeetingThatFailsSaysWhy) {
  Command waiting = Launcher({"--nodes=3"});
  AwaitArrival(waiting);
  EXPECT_THAT(Launcher().Finish(),
              FieldsAre(1, ContainsRegex("has --nodes=2, but .* --nodes=3")));
  EXPECT_THAT(Launcher({"--nodes=3", "--meeting_timeout=1s"}).Finish(),
              FieldsAre(1, ContainsRegex(
                               "2 of 3 launchers arrived \\([^ ]+, [^ ]+\\)")));
}

TEST_F(LaunchHostsTest, BadOptionsAndAMissingStoreGetClearMessages) {
  const ReservedPort unused;
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"--store="}, "--nodes=2 needs --store"},
      {{"--port=1"}, "cannot be given with --store"},
      {{"--store=::1:80"}, "must be HOST:PORT"},
      {{"--store=localhost"}, "must be HOST:PORT"},
      {{"--nodes=0"}, "nodes must be from 1 to 1024"},
      {{"--replace=-1"}, "replacements must be from 0"},
      {{absl::StrFormat("--store=127.0.0.1:%d", unused.number()),
        "--meeting_timeout=20ms"},
       "start one on that host with `store_server"}};
  for (const auto& [flags, message] : cases) {
    EXPECT_THAT(Launcher(flags).Finish(), FieldsAre(1, HasSubstr(message)));
  }
}

TEST_F(LaunchHostsTest, LateLauncherIsRefusedUnlessItReplaces) {
  const Job job(*this, {});
  EXPECT_THAT(Launcher().Finish(),
              FieldsAre(1, HasSubstr("already has its 2 nodes")));
}

TEST_F(LaunchHostsTest, LateLauncherTakesThePlaceOfALostHost) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    Job job(*this, {"--replace=1"});
    job.a.process().Signal(signal);
    job.on_a.AwaitExit();
    Command late = Launcher({"--replace=1"});
    const Worker joiner(late, 0);
    EXPECT_EQ(joiner.Variables({"RANK", "WORLD_SIZE", "TANDEM_JOIN"}), "0 2 1");
    // The joiner is stopped, since the job finishes without admitting it.
    job.on_b.Succeed();
    for (Command* launcher : {&job.b, &late}) {
      EXPECT_THAT(
          launcher->Finish(),
          FieldsAre(
              0, ContainsRegex("first failure: node 0 \\(rank 0\\) on [^\n]*\n"
                               "launch: ranks replaced: 0\n$")));
    }
  }
}

TEST_F(LaunchHostsTest, JoinerWaitsForMembersElsewhereUntilTheyAreSilent) {
  Job job(*this, {"--replace=2", kShortTimeout});
  job.on_a.Kill();
  const Worker joiner(job.a, 1);
  EXPECT_TRUE(joiner.joins());
  job.b.process().Stop();
  EXPECT_THAT(job.a.Finish(),
              FieldsAre(128 + SIGKILL,
                        AllOf(ContainsRegex("node 1 [^\n]* stopped sending"),
                              HasSubstr("no member of the job is left"))));
  // A host that was only cut off goes on with its members.
  job.b.process().Signal(SIGCONT);
  job.on_b.Succeed();
  EXPECT_EQ(job.b.Finish().code, 0);
}

TEST_F(LaunchHostsTest, JobWhoseLaunchersAreAllSilentGivesWayToTheNext) {
  {
    // Its destructor kills both launchers.
    const Job job(*this, {"--replace=1", kShortTimeout});
  }
  const Job next(*this, {"--replace=1", kShortTimeout});
  EXPECT_FALSE(next.on_a.joins() || next.on_b.joins());
}

TEST_F(LaunchHostsTest, LauncherSaysWhatItIsWaitingFor) {
  {
    // Its destructor kills both launchers.
    const Job job(*this, {});
  }
  const ReservedPort unused;
  const std::string address = absl::StrFormat("127.0.0.1:%d", unused.number());
  Command wrong_port = Launcher({"--store=" + address});
  Command relaunched = Launcher({"--heartbeat_timeout=1m"});
  EXPECT_TRUE(wrong_port.ReadUntil("for the store at " + address));
  EXPECT_TRUE(relaunched.ReadUntil(StoreName() + " has an earlier job"));
}

TEST_F(LaunchHostsTest, SpareThatFailsWhileWaitingFailsOnlyItsLauncher) {
  Job job(*this, {"--replace=1"});
  Command spare = Launcher({"--replace=1", "--ranks=2"});
  Worker(spare, 0).Fail();
  Worker(spare, 2).Fail();
  EXPECT_EQ(spare.Finish().code, 3);
  job.on_a.Succeed();
  job.on_b.Succeed();
  for (Command* launcher : {&job.a, &job.b}) {
    EXPECT_THAT(launcher->Finish(), FieldsAre(0, Not(HasSubstr("failure"))));
  }
}

TEST_F(LaunchHostsTest, AdmittedSpareCountsAsAReplacementAndAsAMember) {
  Job job(*this, {"--replace=1"});
  Command spare = Launcher({"--replace=1"});
  for (const int serial : {0, 1}) {
    const Worker worker(spare, serial);
    worker.BecomeMember();
    worker.Fail();
  }
  EXPECT_THAT(job.a.Finish(), FieldsAre(3, HasSubstr("ranks replaced: 2\n")));
}

TEST_F(LaunchHostsTest, StoreThatLostTheJobEndsReplacementsButNotMembers) {
  Job job(*this, {"--replace=5"});
  StartServer();
  job.on_a.Kill();
  EXPECT_THAT(
      job.a.Finish(),
      FieldsAre(1, AllOf(HasSubstr(StoreName() + " has lost the job's record"),
                         Not(HasSubstr("started replacement")))));
  job.on_b.Succeed();
  EXPECT_EQ(job.b.Finish().code, 0);
}

// A store's journal keeps the record, so every later launcher must read it.
TEST(LaunchRecordTest, ReadsVersionOne) {
  constexpr char kSample[] =
      "tandem launch 1\n7a3f\n1\n1\n0\n0\n1\n"
      "c01d\nnode7\n8\n0\n0\n0\n1\n2\n"
      "1\nc01d\nrank 3 was killed\n137\n1\n0\nloss 2.3\\n\n0\n";
  using c10d::launcher::LaunchRecord;
  const LaunchRecord record = {
      .generation = "7a3f",
      .node_count = 1,
      .started = true,
      .nodes = {{.id = "c01d",
                 .host = "node7",
                 .ranks = 8,
                 .state = c10d::launcher::NodeState::kWaiting,
                 .replaced = 2}},
      .first_failure = {{.node_id = "c01d",
                         .description = "rank 3 was killed",
                         .exit_code = 137,
                         .killed = true,
                         .last_lines = "loss 2.3\n"}}};
  EXPECT_THAT(LaunchRecord::Parse(kSample), IsOkAndHolds(record));
  EXPECT_EQ(record.Serialize(), kSample);
}

TEST_F(LaunchHostsTest, SilentStoreFailsOnlyTheLaunchersWithoutMembers) {
  constexpr char kStoreTimeout[] = "--meeting_timeout=5s";
  Job job(*this, {"--replace=5", kShortTimeout, kStoreTimeout});
  Command spare = Launcher({"--replace=5", kShortTimeout, kStoreTimeout});
  const Worker waiting(spare, 0);
  server_->process().Stop();
  job.on_a.Kill();
  for (Command* launcher : {&job.a, &spare}) {
    ASSERT_THAT(launcher->Finish(),
                FieldsAre(1, HasSubstr(StoreName() + " has not answered")));
  }
  server_->process().Signal(SIGCONT);
  job.on_b.Succeed();
  EXPECT_EQ(job.b.Finish().code, 0);
}

TEST_F(LaunchHostsTest, ReplacementStartsWhenTheStoreAnswersAgain) {
  Job job(*this, {"--replace=1", "--heartbeat_timeout=1m"});
  server_->process().Stop();
  job.on_a.Kill();
  // The failure is named during the outage, which may last for minutes.
  ASSERT_TRUE(job.a.ReadUntil("was killed by SIGKILL; waiting for " +
                              StoreName() + " before replacing it\n"));
  server_->process().Signal(SIGCONT);
  EXPECT_TRUE(Worker(job.a, 1).joins());
}

TEST_F(LaunchHostsTest, StoreThatDoesNotAnswerStallsNeitherOutputNorExit) {
  Job job(*this, {"--replace=1"});
  server_->process().Stop();
  job.on_a.Succeed();
  job.on_b.Fail();
  ASSERT_TRUE(job.b.ReadUntil("giving up\n"));
  job.b.process().Signal(SIGTERM);
  EXPECT_EQ(job.a.Finish().code, 0);
  EXPECT_THAT(job.b.Finish(),
              FieldsAre(128 + SIGTERM, HasSubstr("first failure: rank 1 ")));
}

}  // namespace
}  // namespace tandem::test
