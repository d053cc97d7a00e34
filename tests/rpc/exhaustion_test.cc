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
  // The workers pass each other 24 * 23 descriptors.
  EXPECT_THAT(RunRanks(24, MeetWithFewDescriptors, 200), Each(IsOk()));
}

TEST(ExhaustionTest, TooFewDescriptorsIsAnErrorThatSaysHowManyAreNeeded) {
  EXPECT_THAT(RunRanks(12, MeetWithFewDescriptors, 26),
              Each(FailsWith(StatusCode::kResourceExhausted,
                             "12 workers needs 37 file descriptors.* is 26")));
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
