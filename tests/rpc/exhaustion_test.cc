// Tests agents whose process runs short of memory, threads or descriptors.

#include <linux/capability.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "tandem/c10d/rpc/agent.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::rpc::Agent;
using ::testing::Each;

// Lowers the soft limit on `resource`, one of the RLIMIT_ constants.
void SetSoftLimit(int resource, rlim_t value) {
  rlimit limit = {};
  getrlimit(resource, &limit);
  limit.rlim_cur = value;
  ASSERT_EQ(setrlimit(resource, &limit), 0);
}

// Creates an agent and shuts it down, under a limit of `descriptors`.
absl::Status MeetWithFewDescriptors(const Rank& /*rank*/, int descriptors) {
  // Drop all capabilities, which exempt root from the limit on descriptors in
  // flight.
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none = {};
  if (syscall(SYS_capset, &header, none.data()) != 0) {
    return SystemError("capset");
  }
  SetSoftLimit(RLIMIT_NOFILE, descriptors);
  TANDEM_ASSIGN_OR_RETURN(const auto agent,
                          Agent::Create({.creation_timeout = kPatience}));
  return agent->Shutdown(kPatience);
}

TEST(ExhaustionTest, WorkersMayPassMoreDescriptorsInAllThanTheLimit) {
  // The workers pass each other 24 * 7 descriptors.
  EXPECT_THAT(RunRanks(24, MeetWithFewDescriptors, 64), Each(IsOk()));
}

TEST(ExhaustionTest, TooFewDescriptorsIsAnErrorThatSaysHowManyAreNeeded) {
  EXPECT_THAT(RunRanks(12, MeetWithFewDescriptors, 22),
              Each(FailsWith(StatusCode::kResourceExhausted,
                             "12 workers needs 23 file descriptors.* is 22")));
}

// In a job of this size, rank 0 has ranks 1 to 5 as neighbours, and rank 2 is
// a neighbour of rank 7.
constexpr int kTwoBlocks = 10;

// Lets this process open no more descriptors, or many again.
void ForbidDescriptors() { SetSoftLimit(RLIMIT_NOFILE, 3); }
void AllowDescriptors() { SetSoftLimit(RLIMIT_NOFILE, 256); }

// Has rank 0 call rank 7 without a descriptor for the link, and then with one.
absl::Status ConnectWithNoDescriptor(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create());
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  if (rank.index() == 0) {
    ForbidDescriptors();
    EXPECT_THAT(agent->Call(7, "nothing").Wait(),
                FailsWith(StatusCode::kResourceExhausted, "ulimit -n"));
    AllowDescriptors();
    EXPECT_OK(agent->Call(7, "nothing").Wait());
  }
  return agent->Shutdown(kPatience);
}

TEST(ExhaustionTest, ALinkThatLacksADescriptorIsMadeLater) {
  EXPECT_THAT(RunRanks(kTwoBlocks, ConnectWithNoDescriptor), Each(IsOk()));
}

// Has rank 0 shut down while its notification to rank 7 cannot be sent. Its
// idle reports need no new link, and so overtake the notification.
absl::Status ShutDownWithUnsentRequest(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create());
  TANDEM_RETURN_IF_ERROR(
      rank.store()->Barrier("created", rank.size(), kPatience));
  if (rank.index() != 0) return agent->Shutdown(kPatience);
  ForbidDescriptors();
  TANDEM_RETURN_IF_ERROR(agent->Notify(7, "nothing"));
  absl::Status status = agent->Shutdown(kPatience);
  AllowDescriptors();
  return status;
}

TEST(ExhaustionTest, ShutdownFailsForARequestThatCannotBeSent) {
  EXPECT_THAT(RunRanks(kTwoBlocks, ShutDownWithUnsentRequest)[0],
              FailsWith(StatusCode::kResourceExhausted,
                        "Shutdown: cannot connect to rank 7"));
}

// Has rank 2 pass rank 0 a reference to a value on rank 7, and then wait to be
// killed. Rank 0 cannot tell the owner until after that death. Returns the
// outcome of fetching the value on rank 0.
absl::Status InheritReference(const Rank& rank) {
  using Number = c10d::rpc::Remote<int>;
  const auto inherited = std::make_shared<Promise<Number>>();
  const Future<Number> number = inherited->future();
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create());
  TANDEM_RETURN_IF_ERROR(
      agent->Register("make", [&] { return agent->Keep(5); }));
  TANDEM_RETURN_IF_ERROR(agent->Register(
      "keep", [inherited](const Number& value) { inherited->Set(value); }));
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  agent->Start();
  if (rank.index() == 0) ForbidDescriptors();
  TANDEM_RETURN_IF_ERROR(
      rank.store()->Barrier("started", rank.size(), kPatience));
  if (rank.index() == 2) {
    TANDEM_ASSIGN_OR_RETURN(const Number value,
                            agent->Call<Number>(7, "make").Wait());
    TANDEM_RETURN_IF_ERROR(agent->Call(0, "keep", value).Wait());
    rank.Open("passed");
    return rank.Await("never");
  }
  absl::Status status;
  if (rank.index() == 0) {
    TANDEM_RETURN_IF_ERROR(rank.Await("killed"));
    EXPECT_FALSE(agent->Call(2, "nothing").Wait().ok());
    // These calls give a premature report of the loss time to reach the owner.
    for (int i = 0; i < 100; ++i) EXPECT_OK(agent->Call(5, "nothing").Wait());
    AllowDescriptors();
    // A last attempt to connect may have failed just before.
    do {
      status = number.Wait()->Fetch().Wait().status();
    } while (absl::IsResourceExhausted(status));
  }
  EXPECT_THAT(agent->Shutdown(kPatience),
              FailsWith(StatusCode::kUnavailable, "worker2.* died"));
  return status;
}

TEST(ExhaustionTest, AnOwnerKeepsAValueWhoseNewBorrowerCannotReachItYet) {
  Ranks ranks(kTwoBlocks, InheritReference);
  ASSERT_OK(ranks.Await("passed"));
  ranks.Kill(2);
  ranks.Open("killed");
  for (const int rank : {0, 7}) EXPECT_OK(ranks.outcome(rank));
}

// Has rank 0 call rank 1, in whose process no thread can start. Returns the
// status of the call on rank 0.
absl::Status CallWorkerWithNoThreads(const Rank& rank, bool is_urgent) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create());
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}, {is_urgent}));
  if (rank.index() == 1) {
    // No stack of this size can be mapped. Unlike RLIMIT_NPROC, that stops root
    // too.
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, size_t{1} << 60);
    pthread_setattr_default_np(&attributes);
    pthread_attr_destroy(&attributes);
    agent->Start();
    return rank.Await("called");
  }
  absl::Status status = agent->Call(1, "nothing").Wait();
  rank.Open("called");
  return status;
}

TEST(ExhaustionTest, ACallFailsIfTheSystemRefusesItsHandlerAThread) {
  for (const bool is_urgent : {false, true}) {
    EXPECT_THAT(
        RunRanks(2, CallWorkerWithNoThreads, is_urgent),
        ::testing::ElementsAre(FailsWith(StatusCode::kResourceExhausted,
                                         "nothing on worker1: .*thread"),
                               IsOk()));
  }
}

// More than a process can allocate after LeaveLittleMemory.
constexpr int64_t kTooManyBytes = int64_t{48} << 20;

// Lets this process have 32 MiB more of writable private memory.
void LeaveLittleMemory() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmData:") {
  }
  rlim_t kibibytes = 0;
  status >> kibibytes;
  SetSoftLimit(RLIMIT_DATA, (kibibytes << 10) + (rlim_t{32} << 20));
}

// Sends rank 1 requests and replies that it has no memory for, over TCP. Each
// rank expects that only those calls fail.
absl::Status SendTooMuch(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent,
                          Agent::Create({.always_use_tcp = true}));
  const auto text = [] { return std::string(kTooManyBytes, 'x'); };
  const auto tensor = [] {
    return Tensor::Zeros({kTooManyBytes}, DType::kUInt8).value();
  };
  TANDEM_RETURN_IF_ERROR(agent->Register("text", text));
  TANDEM_RETURN_IF_ERROR(agent->Register("tensor", tensor));
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  if (rank.index() == 1) LeaveLittleMemory();
  agent->Start();
  rank.Open("ready " + std::to_string(rank.index()));
  TANDEM_RETURN_IF_ERROR(rank.Await("ready 1"));

  std::vector<absl::Status> errors;
  if (rank.index() == 0) {
    errors = {agent->Call(1, "nothing", text()).Wait(),
              agent->Call(1, "nothing", tensor()).Wait()};
  } else {
    errors = {agent->Call<std::string>(0, "text").Wait().status(),
              agent->Call<Tensor>(0, "tensor").Wait().status()};
  }
  for (const absl::Status& error : errors) {
    EXPECT_THAT(error,
                FailsWith(StatusCode::kResourceExhausted,
                          "worker1 is out of memory.* 5033[0-9]+ bytes"));
    EXPECT_THAT(c10d::RanksAtFault(error), ::testing::IsEmpty());
  }
  EXPECT_OK(agent->Call(1 - rank.index(), "nothing").Wait());
  return agent->Shutdown(kPatience);
}

TEST(ExhaustionTest, AMessageThatCannotBeAllocatedFailsOnlyItsCall) {
  EXPECT_THAT(RunRanks(2, SendTooMuch), Each(IsOk()));
}

// Leaves calls pending on rank 1 whose requests would not all fit in its
// memory.
absl::Status LeaveLargeCallsPending(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, Agent::Create({.threads = 1}));
  const auto later = std::make_shared<Promise<>>();
  TANDEM_RETURN_IF_ERROR(agent->Register(
      "later", [later](const std::string&) { return later->future(); }));
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  TANDEM_RETURN_IF_ERROR(agent->Register("answer", [later] { later->Set(); }));
  if (rank.index() == 1) LeaveLittleMemory();
  agent->Start();
  if (rank.index() == 1) return agent->Shutdown(kPatience);

  constexpr int kCalls = 48;
  const std::string text(kTooManyBytes / kCalls, 'x');
  std::vector<Future<>> calls;
  calls.reserve(kCalls);
  for (int i = 0; i < kCalls; ++i) {
    calls.push_back(agent->Call(1, "later", text));
    // With one thread, this ends after that handler has returned.
    EXPECT_OK(agent->Call(1, "nothing").Wait());
  }
  EXPECT_OK(agent->Call(1, "answer").Wait());
  EXPECT_OK(JoinAll(calls).Wait());
  return agent->Shutdown(kPatience);
}

TEST(ExhaustionTest, AHandlersFutureDoesNotKeepTheRequestsBytes) {
  EXPECT_THAT(RunRanks(2, LeaveLargeCallsPending), Each(IsOk()));
}

}  // namespace
}  // namespace tandem::test
