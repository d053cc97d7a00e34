// How agents begin and end.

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
  // The reply follows the request on one link, so that has arrived.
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

absl::Status LeaveAtOnce(const Rank& rank) {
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
      RunRanks(2, LeaveAtOnce),
      ElementsAre(
          FailsWith(StatusCode::kCancelled, "this agent has shut down"),
          FailsWith(StatusCode::kUnavailable, "worker0.* has shut down")));
}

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

// Rank 0 reads its own address as it goes to the store, so the strangers are
// there before rank 1. Returns how many of them were hung up on.
absl::StatusOr<int> MeetStrangers(const Rank& rank) {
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
  EXPECT_THAT(RunRanks(2, MeetStrangers),
              ElementsAre(IsOkAndHolds(2), IsOkAndHolds(0)));
}

// In round n, rank 1 is late for its store request n, counted anew for each
// creation, and in the later rounds for publishing too. Returns the sums.
absl::StatusOr<std::vector<int>> CallRightAfterCreation(const Rank& rank,
                                                        int rounds) {
  constexpr int kSteps = 50;  // More than a creation has.
  Mutex mutex;
  std::optional<ProcessGroup> published;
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

  std::atomic<int> until_delay = -1;
  const auto delay = [&] {
    if (rank.index() == 1) {
      absl::SleepFor(absl::Milliseconds(5));
    }  // An injected delay.
  };
  const auto store =
      std::make_shared<HookedStore>(rank.store(), [&](std::string_view) {
        if (until_delay-- == 0) delay();
      });
  std::vector<int> sums;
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
  for (int round = 0; round < rounds; ++round) {
    const auto publish = [&](const ProcessGroup& group) {
      if (round >= kSteps) delay();
      const MutexLock lock(mutex);
      if (rank.index() == 1) published = group;
    };
    until_delay = round % kSteps;
    TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                            rank.Join({.publish = publish, .store = store}));
    if (round == kSteps - 1 && until_delay < 0) {
      return absl::InternalError("kSteps is too small");
    }
    TANDEM_RETURN_IF_ERROR(use(group));
    until_delay = round % kSteps;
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

void NeverAnswer(Worker& worker) {
  worker.Register("wait",
                  [latches = worker.latches()] { return latches.Await("go"); });
  worker.Register("never", [never = std::make_shared<Promise<>>(),
                            latches = worker.latches()] {
    latches.Open("asked");
    return never->future();
  });
}

absl::Status AskAndWait(const Rank& rank) {
  const Worker worker(1, {}, rank, NeverAnswer);
  return worker.agent().Call(0, "never").Wait();
}

TEST(AgentTest, ShutdownDoesNotWaitForAnAnswerThatNoOneWants) {
  Ranks caller(1, AskAndWait);
  const Worker own(0, {}, caller, NeverAnswer);
  ASSERT_OK(caller.Await("asked"));
  caller.Kill(0);
  EXPECT_THAT(own.agent().Shutdown(absl::Seconds(10)),
              FailsWith(StatusCode::kUnavailable, "worker1.* died"));
}

TEST(AgentTest, ACallbackCannotWaitForAShutdown) {
  const Job job = StartJob<NeverAnswer>();
  const Future<> shutdown = job->Call(1, "wait").Then(
      [&] { return job->Shutdown(absl::Seconds(10)); });
  job.Open("go");
  EXPECT_THAT(shutdown.Wait(), FailsWith(StatusCode::kFailedPrecondition,
                                         "cannot wait for itself"));
}

}  // namespace
}  // namespace tandem::test
