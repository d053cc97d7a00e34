// Tests the creation, start and shutdown of agents.

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/threading/mutex.h"
#include "tests/rpc/support/hooked_store.h"
#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;

TEST(AgentTest, WorkersOfOneNameAreAllRefused) {
  const auto outcomes = RunRanks(
      2, +[](const Rank&) {
        return rpc::Agent::Create({.name = "twin"}).status();
      });
  EXPECT_THAT(outcomes,
              Each(FailsWith(StatusCode::kFailedPrecondition,
                             "ranks 0 and 1 are both named \"twin\"")));
  EXPECT_THAT(rpc::Agent::Create({.threads = 0}),
              FailsWith(StatusCode::kInvalidArgument, "threads"));
}

TEST(AgentTest, NoThreadOutlivesIt) {
  for (const bool is_urgent : {false, true}) {
    const auto token = std::make_shared<int>();
    ASSERT_OK_AND_ASSIGN(
        auto agent,
        rpc::Agent::Create({.rank = 0,
                            .size = 1,
                            .store = std::make_shared<c10d::MemoryStore>()}));
    // The handler's thread holds a copy of `token` until that thread exits.
    const auto keep = [&] { thread_local const auto kept = token; };
    ASSERT_OK(agent->Register("keep", keep, {.is_urgent = is_urgent}));
    agent->Start();
    const rpc::Client survivor = *agent;
    ASSERT_OK(survivor.Call(0, "keep").Wait());
    EXPECT_EQ(token.use_count(), 2);
    agent.reset();
    EXPECT_EQ(token.use_count(), 1);
  }
}

// Has rank 0 call a function that rank 1 registers only after the request has
// arrived. Returns the call's result, which should be 7, on rank 0, and 7 on
// rank 1.
absl::StatusOr<int> CallBeforeStart(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
  if (rank.index() == 0) {
    TANDEM_RETURN_IF_ERROR(
        agent->Register("open", [&] { rank.Open("called"); }));
    agent->Start();
    const Future<int> early = agent->Call<int>(1, "late");
    rank.Open("sent");
    TANDEM_RETURN_IF_ERROR(agent->Shutdown());
    return early.Wait();
  }
  // The reply to "open" follows rank 0's request on the same link, so once the
  // reply is here, the request is too.
  TANDEM_RETURN_IF_ERROR(rank.Await("sent"));
  TANDEM_RETURN_IF_ERROR(agent->Call(0, "open").Wait());
  TANDEM_RETURN_IF_ERROR(agent->Register("late", [] { return 7; }));
  agent->Start();
  TANDEM_RETURN_IF_ERROR(agent->Shutdown());
  return 7;
}

TEST(AgentTest, ARequestWaitsForStart) {
  RanksOptions options(2);
  options.rank_zero_hosts = true;
  EXPECT_THAT(RunRanks(options, CallBeforeStart), Each(IsOkAndHolds(7)));
}

// Has each of two ranks call a function of the other that never replies. Rank 0
// then calls ShutdownNow, twice. Returns the status of this rank's call.
absl::Status ShutDownDuringCalls(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
  const auto never = std::make_shared<Promise<>>();
  TANDEM_RETURN_IF_ERROR(agent->Register("never", [&rank, never] {
    rank.Open("serving on " + std::to_string(rank.index()));
    return never->future();
  }));
  agent->Start();
  const Future<> call = agent->Call(1 - rank.index(), "never");
  if (rank.index() == 0) {
    TANDEM_RETURN_IF_ERROR(rank.Await("serving on 0"));
    TANDEM_RETURN_IF_ERROR(rank.Await("serving on 1"));
    agent->ShutdownNow();
    agent->ShutdownNow();
  }
  return call.Wait();
}

TEST(AgentTest, ShutdownNowEndsCallsInBothDirections) {
  EXPECT_THAT(
      RunRanks(2, ShutDownDuringCalls),
      ElementsAre(
          FailsWith(StatusCode::kCancelled, "this agent has shut down"),
          FailsWith(StatusCode::kUnavailable, "worker0.* has shut down")));
}

// Has rank 0 call Shutdown with a short timeout, while rank 1 never calls it.
absl::Status ShutDownAlone(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
  if (rank.index() == 1) return rank.Await("gave up");
  absl::Status status = agent->Shutdown(absl::Milliseconds(50));
  rank.Open("gave up");
  return status;
}

TEST(AgentTest, ShutdownNamesWhoDidNotCallIt) {
  EXPECT_THAT(
      RunRanks(2, ShutDownAlone),
      ElementsAre(FailsWith(StatusCode::kDeadlineExceeded, "worker1"), IsOk()));
}

// Opens two connections without the job's secret to rank 0's TCP port during
// creation, and returns how many of them rank 0 hung up on. Rank 0 opens them
// itself, as its address is about to go to the store, so they precede rank 1's.
absl::StatusOr<int> CountRefusedStrangers(const Rank& rank) {
  std::vector<Fd> strangers;
  const auto intrude = [&](std::string_view appended) {
    constexpr std::string_view kHost = " 127.0.0.1 ";
    const size_t at = appended.find(kHost);
    if (rank.index() != 0 || at == std::string_view::npos) return;
    const int port = std::stoi(std::string(appended.substr(at + kHost.size())));
    for (const std::string& greeting :
         {std::string(32, '0') + "          1", std::string(4096, '\xFF')}) {
      strangers.push_back(
          ConnectTcp("127.0.0.1", port, Deadline::After(kPatience)).value());
      Worker::Require(
          Send(strangers.back(), greeting, Deadline::After(kPatience)));
    }
  };
  TANDEM_ASSIGN_OR_RETURN(
      const auto agent,
      rpc::Agent::Create(
          {.store = std::make_shared<HookedStore>(rank.store(), intrude),
           .always_use_tcp = true}));
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  agent->Start();
  TANDEM_RETURN_IF_ERROR(agent->Call(1 - rank.index(), "nothing").Wait());
  int refused = 0;
  for (const Fd& stranger : strangers) {
    char byte = 0;
    refused += absl::IsUnavailable(
                   Receive(stranger, {&byte, 1}, Deadline::After(kPatience)))
                   ? 1
                   : 0;
  }
  TANDEM_RETURN_IF_ERROR(agent->Shutdown());
  return refused;
}

TEST(AgentTest, AConnectionWithoutTheSecretIsDropped) {
  EXPECT_THAT(RunRanks(2, CountRefusedStrangers),
              ElementsAre(IsOkAndHolds(2), IsOkAndHolds(0)));
}

// Checks that a handler can use a process group as soon as its caller's
// creation of that group has returned. In each iteration the ranks create a
// group and then a subgroup. After each, rank 0 at once calls "reduce" on rank
// 1, whose handler must find the group through the `publish` option and join an
// all-reduce.
//
// To vary the timing, iteration n delays rank 1 before its store request number
// n % kSteps of each creation. From iteration kSteps on, it also delays
// publishing. Returns the sums, each of which should be 1 + 10.
absl::StatusOr<std::vector<int>> CallRightAfterCreation(const Rank& rank,
                                                        int iterations) {
  constexpr int kSteps = 50;  // More store requests than a creation makes.
  Mutex mutex;
  std::optional<ProcessGroup> published;
  // Returns the group that was last published, and clears it.
  const auto take = [&] {
    const MutexLock lock(mutex);
    return std::exchange(published, std::nullopt);
  };
  const auto sum_over = [&](const ProcessGroup& group,
                            int value) -> absl::StatusOr<int> {
    TANDEM_RETURN_IF_ERROR(
        group.AllReduce(Tensor::Borrow(absl::MakeSpan(&value, 1))).Wait());
    return value;
  };
  TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
  TANDEM_RETURN_IF_ERROR(
      agent->Register("reduce", [&](const std::string& latch) {
        const std::optional<ProcessGroup> group = take();
        absl::Status status =
            group ? sum_over(*group, 10).status()
                  : absl::NotFoundError("no group was published");
        rank.Open(latch);
        return status;
      }));
  agent->Start();

  // How many more store requests pass before one is delayed.
  std::atomic<int> until_delay = -1;
  const auto delay = [&] {
    if (rank.index() == 1) {
      absl::SleepFor(absl::Milliseconds(5));  // An injected delay.
    }
  };
  const auto store =
      std::make_shared<HookedStore>(rank.store(), [&](std::string_view) {
        if (until_delay-- == 0) delay();
      });
  std::vector<int> sums;
  // Runs one all-reduce between rank 0 and the handler on rank 1, and records
  // its sum. Rank 1's own thread only waits for its handler.
  const auto use = [&](const ProcessGroup& group) -> absl::Status {
    const std::string latch = "reduced " + std::to_string(sums.size());
    if (rank.index() == 1) {
      sums.push_back(11);
      return rank.Await(latch);
    }
    int value = 1;
    const Future<> call = agent->Call(1, "reduce", latch);
    const Future<> reduced =
        group.AllReduce(Tensor::Borrow(absl::MakeSpan(&value, 1)));
    if (!call.Wait().ok()) group.Abort("the call failed");
    reduced.Wait().IgnoreError();
    sums.push_back(value);
    return call.Wait();
  };
  for (int iteration = 0; iteration < iterations; ++iteration) {
    const auto publish = [&](const ProcessGroup& group) {
      if (iteration >= kSteps) delay();
      const MutexLock lock(mutex);
      if (rank.index() == 1) published = group;
    };
    until_delay = iteration % kSteps;
    TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                            rank.Join({.publish = publish, .store = store}));
    if (iteration == kSteps - 1 && until_delay < 0) {
      return absl::InternalError("kSteps is too small");
    }
    TANDEM_RETURN_IF_ERROR(use(group));
    until_delay = iteration % kSteps;
    TANDEM_ASSIGN_OR_RETURN(const auto subgroup,
                            group.Subgroup({0, 1}, {.publish = publish}));
    TANDEM_RETURN_IF_ERROR(use(*subgroup));
  }
  TANDEM_RETURN_IF_ERROR(agent->Shutdown());
  return sums;
}

TEST(AgentTest, AHandlerFindsAGroupThatItsCallerHasJustCreated) {
  EXPECT_THAT(RunRanks(2, CallRightAfterCreation, 100),
              Each(IsOkAndHolds(std::vector<int>(200, 11))));
}

// Registers "wait", which blocks until the latch "go" opens, and "never", which
// opens "asked" and returns a future that never becomes ready.
void RegisterBlockingHandlers(Worker& worker) {
  worker.Register("wait",
                  [latches = worker.latches()] { return latches.Await("go"); });
  worker.Register("never", [never = std::make_shared<Promise<>>(),
                            latches = worker.latches()] {
    latches.Open("asked");
    return never->future();
  });
}

// Runs worker 1, which calls "never" on worker 0 and waits until it is killed.
absl::Status CallNeverAndWait(const Rank& rank) {
  const Worker worker(1, {}, rank, RegisterBlockingHandlers);
  return worker.agent().Call(0, "never").Wait();
}

TEST(AgentTest, ShutdownDoesNotWaitForAnAnswerThatNoOneWants) {
  Ranks caller(1, CallNeverAndWait);
  const Worker own(0, {}, caller, RegisterBlockingHandlers);
  ASSERT_OK(caller.Await("asked"));
  caller.Kill(0);
  EXPECT_THAT(own.agent().Shutdown(absl::Seconds(10)),
              FailsWith(StatusCode::kUnavailable, "worker1.* died"));
}

TEST(AgentTest, ACallbackCannotWaitForAShutdown) {
  const Job job = StartJob<RegisterBlockingHandlers>();
  const Future<> shutdown = job->Call(1, "wait").Then(
      [&] { return job->Shutdown(absl::Seconds(10)); });
  job.Open("go");
  EXPECT_THAT(shutdown.Wait(), FailsWith(StatusCode::kFailedPrecondition,
                                         "cannot wait for itself"));
}

}  // namespace
}  // namespace tandem::test
