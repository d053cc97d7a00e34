// Tests that a rank which is killed or stopped while a group is being created
// is named by every survivor, whatever step it had reached.
//
// Each scenario runs one job of three ranks for each step of the victim: see
// SetStepHook. To save time, most try only some of the steps. Set
// TANDEM_TEST_EVERY_STEP to try them all, which takes some minutes.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "tandem/c10d/rpc/agent.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/groups/creation/system_calls.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;

enum class Creation { kInit, kSubgroup, kSplit, kRegroup, kAgent };

// How many hosts the ranks are on. With two, rank 2 has one to itself.
enum class Hosts { kOne, kTwo };

// kOutside is a store in the test's process, as a launcher's is.
enum class StoreHost { kOutside, kRankZero };

struct Scenario {
  Creation creation;
  Hosts hosts;
  StoreHost store_host;
  int victim;
  int signal;
  bool on_gloo = false;  // Otherwise the default backend, shm or hybrid.
};

// The deadline at which a stopped rank is named. A killed rank must be named
// without one, so those jobs get a deadline that outlasts the harness's.
constexpr absl::Duration kStopTimeout = absl::Seconds(2);

bool Mentions(std::string_view sent, std::string_view key) {
  return sent.find(key) != std::string_view::npos;
}

// Sends the scenario's signal to the victim before its step number `step`.
// Steps count while `counting` is set, and `steps` holds their number.
//
// A process that dies before the others know of it cannot be told from one that
// has not started. So when a job's first group is created, a kill counts steps
// only from the victim's arrival, and for rank 0 from everyone's.
struct Saboteur {
  void BeforeStep(std::string_view sent) {
    if (awaits_arrival && Mentions(sent, "gate/0/log")) {
      rank.Open("arrived " + std::to_string(rank.index()));
      if (rank.index() != 0) counting = true;
    }
    if (rank.index() != scenario.victim) return;
    if (awaits_arrival && !counting && Mentions(sent, "gate/0/verdict")) {
      counting = rank.Await("arrived 1").ok() && rank.Await("arrived 2").ok();
    }
    if (counting && steps++ == step) Strike();
  }

  // Sends the signal, and never returns: other threads may take it first.
  [[noreturn]] void Strike() const {
    kill(getpid(), scenario.signal);
    while (true) pause();
  }

  const Rank rank;
  const Scenario scenario;
  const int step;
  const bool awaits_arrival =
      scenario.signal == SIGKILL && (scenario.creation == Creation::kInit ||
                                     scenario.creation == Creation::kAgent);
  std::atomic<bool> counting = false;
  std::atomic<int> steps = 0;
};

// Creates the scenario's kind of group. All but kInit need a `parent`.
absl::StatusOr<ProcessGroup> CreateGroup(
    const Rank& rank, Creation creation, absl::Duration timeout,
    const std::optional<ProcessGroup>& parent) {
  if (creation == Creation::kInit) {
    return rank.Join({.creation_timeout = timeout});
  }
  if (creation == Creation::kRegroup) {
    return parent->Regroup({.patience = timeout});
  }
  TANDEM_ASSIGN_OR_RETURN(const std::optional<ProcessGroup> group,
                          creation == Creation::kSubgroup
                              ? parent->Subgroup({0, 1, 2})
                              : parent->Split(0, -rank.index()));
  return *group;
}

// Blocks until all ranks have called it with `name`.
absl::Status Meet(const Rank& rank, const std::string& name) {
  return rank.store()->Barrier(name, rank.size(), kPatience);
}

// Plays one rank of `scenario`, whose victim is lost at `step`, or else once
// its creation has returned. A survivor returns the error of its creation, or 0
// if that succeeded. With a negative `step` no rank is lost, and the victim
// returns how many steps it took.
absl::StatusOr<int> CreateAndLoseARank(const Rank& rank, Scenario scenario,
                                       int step) {
  if (scenario.hosts == Hosts::kTwo) MoveToClonedMachine(rank.index() / 2);
  const auto saboteur = std::make_shared<Saboteur>(rank, scenario, step);
  SetStepHook([=](std::string_view sent) { saboteur->BeforeStep(sent); });
  const absl::Duration timeout =
      scenario.signal == SIGSTOP && step >= 0 ? kStopTimeout : 10 * kPatience;

  std::optional<ProcessGroup> parent;
  if (scenario.creation != Creation::kInit &&
      scenario.creation != Creation::kAgent) {
    TANDEM_RETURN_IF_ERROR(Meet(rank, "started"));
    TANDEM_ASSIGN_OR_RETURN(parent, rank.Join({.creation_timeout = timeout}));
  }
  TANDEM_RETURN_IF_ERROR(Meet(rank, "ready"));
  saboteur->counting = !saboteur->awaits_arrival;
  absl::StatusOr<ProcessGroup> group;
  absl::StatusOr<std::unique_ptr<c10d::rpc::Agent>> agent;
  absl::Status status;
  if (scenario.creation == Creation::kAgent) {
    agent = c10d::rpc::Agent::Create(
        {.creation_timeout = timeout, .network = {.interface = "lo"}});
    status = agent.status();
  } else {
    group = CreateGroup(rank, scenario.creation, timeout, parent);
    status = group.status();
  }
  saboteur->counting = false;
  if (step < 0) {
    TANDEM_RETURN_IF_ERROR(status);
    return saboteur->steps.load();
  }
  if (rank.index() == scenario.victim) saboteur->Strike();

  // A survivor that exits would be a second lost rank to a slower one.
  TANDEM_RETURN_IF_ERROR(rank.store()->Barrier("survived", 2, kPatience));
  if (group.ok()) group->Abort("done");
  if (parent) parent->Abort("done");
  TANDEM_RETURN_IF_ERROR(status);
  return 0;
}

RanksOptions JobOf(const Scenario& scenario) {
  RanksOptions options(3);
  options.rank_zero_hosts = scenario.store_host == StoreHost::kRankZero;
  options.environment = {{"TANDEM_BACKEND", scenario.on_gloo ? "gloo" : ""},
                         {"GLOO_SOCKET_IFNAME", "lo"}};
  return options;
}

// Runs several jobs at once, since each spends most of its time waiting, and
// checks their survivors.
class JobBatch {
 public:
  ~JobBatch() { Check(); }

  // Starts a job for every `stride`-th step of `scenario`.
  void Sweep(const Scenario& scenario, int stride) {
    if (every_step_) stride = 1;
    ASSERT_OK_AND_ASSIGN(const int steps,
                         RunRanks(JobOf(scenario), CreateAndLoseARank, scenario,
                                  -1)[scenario.victim]);
    ASSERT_GT(steps, 10);
    for (int step = stride / 2; step < steps; step += stride) {
      Start(scenario, step);
    }
  }

  // Starts a job whose victim is lost at `step`.
  void Start(const Scenario& scenario, int step) {
    if (jobs_.size() == max_jobs_) CheckOldest();
    jobs_.push_back({scenario, step,
                     std::make_unique<Ranks<absl::StatusOr<int>>>(
                         JobOf(scenario), CreateAndLoseARank, scenario, step)});
  }

 private:
  struct Job {
    Scenario scenario;
    int step;
    std::unique_ptr<Ranks<absl::StatusOr<int>>> ranks;
  };

  void Check() {
    while (!jobs_.empty()) CheckOldest();
  }

  // Expects each survivor either to have succeeded, because the victim had done
  // its part, or to blame just the victim. Regroup must go on without the
  // victim, unless the store is lost with it.
  void CheckOldest() {
    const auto& [scenario, step, ranks] = jobs_.front();
    const bool must_succeed =
        scenario.creation == Creation::kRegroup &&
        (scenario.victim != 0 || scenario.store_host == StoreHost::kOutside);
    for (int survivor = 0; survivor < 3; ++survivor) {
      if (survivor == scenario.victim) continue;
      const absl::Status status = ranks->outcome(survivor).status();
      if (status.ok()) continue;
      EXPECT_TRUE(!must_succeed &&
                  c10d::RanksAtFault(status) == std::vector{scenario.victim} &&
                  status.code() == (scenario.signal == SIGKILL
                                        ? StatusCode::kUnavailable
                                        : StatusCode::kDeadlineExceeded))
          << absl::StrFormat(
                 "creation %d, hosts %d, store %d, gloo %d: rank %d gets "
                 "signal %d at step %d, and rank %d reports ",
                 static_cast<int>(scenario.creation),
                 static_cast<int>(scenario.hosts),
                 static_cast<int>(scenario.store_host), scenario.on_gloo,
                 scenario.victim, scenario.signal, step, survivor)
          << status;
    }
    jobs_.pop_front();
  }

  const bool every_step_ = std::getenv("TANDEM_TEST_EVERY_STEP") != nullptr;
  const size_t max_jobs_ = every_step_ ? 40 : 12;
  std::list<Job> jobs_;
};

TEST(LostRankTest, KilledAtEveryStepOfASubgroup) {
  JobBatch().Sweep(
      {Creation::kSubgroup, Hosts::kOne, StoreHost::kOutside, 1, SIGKILL}, 1);
}

// Sweeps each kind of creation, backend, store and victim with `signal`.
void SweepScenarios(int signal, int stride) {
  using enum Creation;
  using enum Hosts;
  using enum StoreHost;
  JobBatch batch;
  for (const Scenario& scenario : std::vector<Scenario>{
           {kInit, kOne, kRankZero, 0, signal},
           {kInit, kTwo, kOutside, 0, signal},
           {kInit, kTwo, kRankZero, 2, signal},
           {kInit, kOne, kOutside, 1, signal, /*on_gloo=*/true},
           {kSubgroup, kTwo, kOutside, 1, signal},
           {kSplit, kOne, kRankZero, 0, signal},
           {kSplit, kOne, kRankZero, 2, signal},
           {kRegroup, kOne, kOutside, 0, signal},
           {kRegroup, kOne, kRankZero, 0, signal},
           {kAgent, kTwo, kRankZero, 1, signal}}) {
    batch.Sweep(scenario, stride);
  }
}

// The store's host must not close it while a survivor still needs the cause.
TEST(LostRankTest, KilledAsItArrivesAtAHostedStore) {
  JobBatch batch;
  for (const int step : {0, 1, 0, 1, 0, 1}) {
    batch.Start(
        {Creation::kInit, Hosts::kTwo, StoreHost::kRankZero, 2, SIGKILL}, step);
  }
}

TEST(LostRankTest, KilledInEveryKindOfCreation) { SweepScenarios(SIGKILL, 37); }

TEST(LostRankTest, StoppedInEveryKindOfCreation) {
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
  GTEST_SKIP() << "so many slow processes could miss the short deadline";
#endif
  SweepScenarios(SIGSTOP, 71);
}

// Returns the status of joining a job of three, as rank `first` plus this
// process's index. It opens a latch as it arrives.
absl::Status JoinJobOfThree(const Rank& rank, int first) {
  const int index = first + rank.index();
  SetStepHook([=](std::string_view sent) {
    if (Mentions(sent, "gate/0/count")) {
      rank.Open("arrived " + std::to_string(index));
    }
  });
  return rank.Join({.rank = index, .size = 3}).status();
}

// A store that outlives the jobs which meet at it.
class OwnStoreTest : public ::testing::Test {
 protected:
  // Returns options for `processes` that meet at the store.
  RanksOptions Processes(int processes, int restarts = 0) const {
    RanksOptions options(processes);
    options.environment = {
        {"MASTER_PORT", std::to_string(server_->port())},
        {"TORCHELASTIC_RESTART_COUNT", std::to_string(restarts)}};
    return options;
  }

  static auto NamesDeathOf(int rank) {
    return ::testing::AllOf(
        FailsWith(StatusCode::kUnavailable,
                  absl::StrFormat("rank %d .* died", rank)),
        ::testing::ResultOf(c10d::RanksAtFault, ElementsAre(rank)));
  }

  // Has ranks 0 and 1 of three arrive, kills `victim`, and expects the other to
  // name it.
  void KillOneOfTwo(int victim) {
    Ranks early(Processes(2), JoinJobOfThree, 0);
    ASSERT_OK(early.Await("arrived 1"));
    early.Kill(victim);
    EXPECT_THAT(early.outcome(1 - victim), NamesDeathOf(victim));
  }

  const std::unique_ptr<c10d::TcpStoreServer> server_ =
      c10d::TcpStoreServer::Start().value();
};

TEST_F(OwnStoreTest, ARankThatStartsAfterADeathLearnsOfIt) {
  for (const int victim : {0, 1}) {
    KillOneOfTwo(victim);
    EXPECT_THAT(RunRanks(Processes(1), JoinJobOfThree, 2),
                Each(NamesDeathOf(victim)));
    // The whole job starts again, and rank 0 comes last.
    Ranks followers(Processes(2), JoinJobOfThree, 1);
    ASSERT_OK(followers.Await("arrived 2"));
    EXPECT_THAT(RunRanks(Processes(1), JoinJobOfThree, 0), Each(IsOk()));
    EXPECT_THAT(followers.outcomes(), Each(IsOk()));
  }
}

TEST_F(OwnStoreTest, ARestartedJobIgnoresTheDeathInTheLastOne) {
  KillOneOfTwo(0);
  const auto wait_alone = +[](const Rank& rank) {
    return rank.Join({.timeout = absl::Seconds(1), .rank = 2, .size = 3})
        .status();
  };
  EXPECT_THAT(
      RunRanks(Processes(1, /*restarts=*/1), wait_alone),
      Each(FailsWith(StatusCode::kDeadlineExceeded, "rank 0 did not arrive")));
}

}  // namespace
}  // namespace tandem::test
