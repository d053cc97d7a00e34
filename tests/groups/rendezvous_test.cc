#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/reserved_port.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

absl::Status JoinAndClose(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return group.Close();
}

RanksOptions AtPort(int size, int port, bool hosted_by_launcher) {
  RanksOptions options(size);
  options.environment = {
      {"MASTER_PORT", std::to_string(port)},
      {"TORCHELASTIC_USE_AGENT_STORE", hosted_by_launcher ? "True" : "False"}};
  return options;
}

int CountDescriptors() {
  return static_cast<int>(
      std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
}

absl::StatusOr<int> CreateOverAndOver(const Rank& rank) {
  TANDEM_RETURN_IF_ERROR(JoinAndClose(rank));
  const int descriptors = CountDescriptors();
  for (int i = 0; i < 100; ++i) TANDEM_RETURN_IF_ERROR(JoinAndClose(rank));
  return CountDescriptors() - descriptors;
}

TEST(RendezvousTest, GroupsComeAndGoOnOneAddressAndLeaveNothing) {
  for (const bool rank_zero_hosts : {false, true}) {
    RanksOptions options(3);
    options.rank_zero_hosts = rank_zero_hosts;
    Ranks ranks(options, CreateOverAndOver);
    EXPECT_THAT(ranks.outcomes(), Each(IsOkAndHolds(0)));
    EXPECT_THAT(ranks.store()->ListKeys(), IsOkAndHolds(IsEmpty()));
  }
}

absl::StatusOr<bool> CheckThatAllHavePublished(const Rank& rank) {
  const auto publish = [&](const ProcessGroup& group) {
    if (group.rank() == 1) {
      absl::SleepFor(absl::Milliseconds(100));  // An injected delay.
    }
    rank.Open("published " + std::to_string(group.rank()));
  };
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.publish = publish}));
  return rank.store()->Check({"latch/published 0", "latch/published 1"});
}

TEST(RendezvousTest, CreationReturnsOnlyAfterEveryRankHasPublished) {
  EXPECT_THAT(RunRanks(2, CheckThatAllHavePublished), Each(IsOkAndHolds(true)));
}

absl::Status FailOnRankOne(const Rank& rank, bool in_backend) {
  c10d::InitOptions options;
  if (rank.index() == 1 && in_backend) {
    options.backend = [](c10d::BackendContext&) {
      return absl::UnknownError("boom");
    };
  }
  if (rank.index() == 1) {
    options.publish = [](const ProcessGroup&) {
      throw std::runtime_error("boom");
    };
  }
  return rank.Join(options).status();
}

TEST(RendezvousTest, FailureOnOneRankReachesAll) {
  for (const bool in_backend : {false, true}) {
    const auto named = FailsWith(StatusCode::kUnknown, "rank 1 .*boom");
    EXPECT_THAT(
        RunRanks(3, FailOnRankOne, in_backend),
        ElementsAre(named, FailsWith(StatusCode::kUnknown, "boom"), named));
  }
}

// Process i joins as places[i].
absl::Status JoinAs(const Rank& rank,
                    const std::vector<c10d::Placement>& places,
                    absl::Duration timeout) {
  const c10d::Placement place = places[rank.index()];
  return rank.Join({.timeout = timeout, .rank = place.rank, .size = place.size})
      .status();
}

TEST(RendezvousTest, ConflictsAreToldToAllWithNoTimeout) {
  const auto told = [](const char* pattern) {
    return Each(FailsWith(StatusCode::kFailedPrecondition, pattern));
  };
  EXPECT_THAT(RunRanks(3, JoinAs, {{0, 3}, {1, 3}, {1, 3}}, kPatience),
              told("two processes claim rank 1"));
  EXPECT_THAT(RunRanks(2, JoinAs, {{0, 2}, {0, 2}}, kPatience),
              told("two processes claim rank 0"));
  RanksOptions hosted(2);
  hosted.rank_zero_hosts = true;
  EXPECT_THAT(RunRanks(hosted, JoinAs, {{0, 2}, {1, 3}}, kPatience),
              told("world size: 2 on rank 0; 3 on rank 1"));
}

TEST(RendezvousTest, MissingRanksAreNamed) {
  EXPECT_THAT(RunRanks(1, JoinAs, {{0, 4}}, absl::Seconds(2)),
              Each(FailsWith(StatusCode::kDeadlineExceeded,
                             "ranks 1-3 did not arrive")));
  EXPECT_THAT(
      RunRanks(1, JoinAs, {{1, 2}}, absl::Seconds(2)),
      Each(FailsWith(StatusCode::kDeadlineExceeded, "rank 0 did not arrive")));
}

TEST(RendezvousTest, RestartedJobIgnoresTheKilledOnesKeys) {
  const auto server = c10d::TcpStoreServer::Start().value();
  const auto store =
      c10d::TcpStore::Connect("127.0.0.1", server->port()).value();
  const RanksOptions one_process =
      AtPort(1, server->port(), /*hosted_by_launcher=*/true);
  std::string stale_round;
  {
    const Ranks killed(one_process, JoinAs, {{0, 2}}, kPatience);
    ASSERT_OK_AND_ASSIGN(const std::string announcement,
                         store->Get("tandem/default/round"));
    stale_round =
        "tandem/default/" + announcement.substr(0, announcement.find(' '));
  }
  // The new rank 1 completes the dead leader's round, and must not believe it.
  Ranks follower(one_process, JoinAs, {{1, 2}}, kPatience);
  ASSERT_OK(store->Get(stale_round + "/gate/0/verdict"));
  EXPECT_THAT(RunRanks(one_process, JoinAs, {{0, 2}}, kPatience), Each(IsOk()));
  EXPECT_OK(follower.outcome(0));
}

absl::Status HoldTheGroup(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  rank.Open("formed");
  TANDEM_RETURN_IF_ERROR(rank.Await("release"));
  return group.Barrier().Wait();
}

TEST(RendezvousTest, SecondJobOnThePortFailsAtOnceAndSparesTheFirst) {
  const ReservedPort port;
  const RanksOptions options =
      AtPort(2, port.number(), /*hosted_by_launcher=*/false);
  Ranks first(options, HoldTheGroup);
  ASSERT_OK(first.Await("formed"));
  EXPECT_THAT(
      RunRanks(options, JoinAndClose),
      ElementsAre(FailsWith(StatusCode::kAlreadyExists, "port is taken"),
                  FailsWith(StatusCode::kFailedPrecondition,
                            "belongs to another job")));
  first.Open("release");
  EXPECT_THAT(first.outcomes(), Each(IsOk()));
}

absl::StatusOr<int64_t> OutstayTheHost(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 0) {
    TANDEM_RETURN_IF_ERROR(group.Close());
    return 0;
  }
  absl::SleepFor(absl::Milliseconds(100));  // An injected delay.
  TANDEM_ASSIGN_OR_RETURN(const c10d::StoreAddress address,
                          c10d::StoreAddressFromEnvironment());
  TANDEM_ASSIGN_OR_RETURN(
      const auto store,
      c10d::TcpStore::Connect(address.host, address.port,
                              {.timeout = absl::Seconds(10)}));
  return store->Add("still there", 1);
}

TEST(RendezvousTest, StoresHostWaitsForTheOthersToLeave) {
  RanksOptions options(2);
  options.rank_zero_hosts = true;
  EXPECT_THAT(RunRanks(options, OutstayTheHost),
              ElementsAre(IsOk(), IsOkAndHolds(1)));
}

// Sets "NAME=value" and unsets "NAME".
absl::StatusOr<int> JoinAfterEditing(const Rank& rank,
                                     const std::vector<std::string>& edits) {
  for (const std::string& edit : edits) {
    const size_t equals = edit.find('=');
    if (equals == std::string::npos) {
      unsetenv(edit.c_str());
    } else {
      setenv(edit.substr(0, equals).c_str(), edit.c_str() + equals + 1, 1);
    }
  }
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  return group.size();
}

TEST(RendezvousTest, LaunchersVariablesAreCheckedAndTakenFromOneFamily) {
  const auto join = [](const std::vector<std::string>& edits) {
    return RunRanks(1, JoinAfterEditing, edits)[0];
  };
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(join({"RANK=1"}),
              invalid("RANK is \"1\".*0 to 0 \\(WORLD_SIZE is 1\\)"));
  EXPECT_THAT(join({"WORLD_SIZE=two"}), invalid("WORLD_SIZE is \"two\""));
  EXPECT_THAT(join({"WORLD_SIZE"}), invalid("WORLD_SIZE is not set"));
  EXPECT_THAT(join({"MASTER_ADDR="}), invalid("MASTER_ADDR is empty"));
  EXPECT_THAT(join({"MASTER_PORT=70000"}), invalid("MASTER_PORT is \"70000\""));
  EXPECT_THAT(join({"TANDEM_BACKEND=mpi"}),
              invalid("TANDEM_BACKEND: .*\"mpi\""));
  EXPECT_THAT(join({"RANK", "WORLD_SIZE", "SLURM_PROCID=0", "SLURM_NTASKS=4"}),
              invalid("start this program with a launcher"));
  EXPECT_THAT(join({"RANK", "WORLD_SIZE", "PMI_RANK=0", "PMI_SIZE=1",
                    "SLURM_PROCID=3", "SLURM_STEP_NUM_TASKS=4"}),
              IsOkAndHolds(1));
}

absl::Status CloseInsidePublish(const Rank& rank) {
  return rank
      .Join({.publish =
                 [](const ProcessGroup& group) {
                   if (group.rank() == 1) group.Close().IgnoreError();
                 }})
      .status();
}

TEST(RendezvousTest, ClosingAGroupThatIsStillFormingFailsItsCreation) {
  EXPECT_THAT(RunRanks(2, CloseInsidePublish),
              Each(FailsWith(StatusCode::kCancelled, "closed")));
}

absl::Status DieInsidePublish(const Rank& rank) {
  return rank
      .Join({.publish =
                 [](const ProcessGroup& group) {
                   if (group.rank() == 1) _exit(1);
                 }})
      .status();
}

TEST(RendezvousTest, RankThatDiesAfterArrivingIsNamedWithNoTimeout) {
  const auto named = FailsWith(StatusCode::kUnavailable, "rank 1 .* died");
  EXPECT_THAT(RunRanks(3, DieInsidePublish),
              ElementsAre(named, ::testing::_, named));

  Ranks early(2, JoinAs, {{0, 3}, {1, 3}}, kPatience);
  ASSERT_OK_AND_ASSIGN(const std::string round,
                       early.store()->Get("tandem/default/round"));
  const std::string arrivals =
      "tandem/default/" + round.substr(0, round.find(' ')) + "/gate/0/count";
  while (early.store()->Add(arrivals, 0).value_or(2) < 2) {
    std::this_thread::yield();
  }
  early.Kill(1);
  EXPECT_THAT(early.outcome(0), named);
}

absl::Status WorkUnderResourceLimits(const Rank& rank) {
  const rlimit file_size = {64 << 20, 64 << 20};
  setrlimit(RLIMIT_FSIZE, &file_size);
  // Sanitizers map terabytes, so the limit comes on top of what is in use.
  size_t pages_in_use = 0;
  std::ifstream("/proc/self/statm") >> pages_in_use;
  const rlim_t bytes = pages_in_use * getpagesize() + (rlim_t{2} << 30);
  const rlimit addresses = {bytes, bytes};
  setrlimit(RLIMIT_AS, &addresses);

  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const auto allocator,
                          allocator::CachingAllocator::Create(Device::Cpu()));
  TANDEM_RETURN_IF_ERROR(allocator.Allocate(1 << 20).status());
  TANDEM_RETURN_IF_ERROR(group.allocator().Allocate(1 << 20).status());
  return rank.Join({.backend = c10d::ShmBackend({.pool_bytes = 1 << 30})})
      .status();
}

TEST(RendezvousTest, DefaultsFitUnderUlimitsAndExcessIsAnError) {
  EXPECT_THAT(RunRanks(2, WorkUnderResourceLimits),
              Each(FailsWith(StatusCode::kResourceExhausted,
                             "1073741824 bytes.*ulimit -f")));
}

}  // namespace
}  // namespace tandem::test
