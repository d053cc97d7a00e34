// Tests rendezvous, by which ranks find each other through a store and create a
// group: repeated creation, the `publish` callback, ranks that conflict, die or
// never arrive, stale keys and other jobs, and the launcher's variables.
//
// Two cases read rendezvous's own keys to time a fault. The key "round" starts
// with the id of the current attempt, and "gate/0/count" and "gate/0/verdict"
// hold the arrivals at that attempt's first barrier and the barrier's result.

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

// Creates a group, runs a barrier and closes it. Returns the first error.
absl::Status JoinAndClose(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return group.Close();
}

// Returns options for `size` ranks that meet at the store on `port`. Unless
// `hosted_by_launcher`, rank 0 must host that store itself.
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

// Creates and closes a group 100 times, after once to warm up. Returns the
// number of descriptors that leaked.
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

// Joins with a `publish` callback that is slow on rank 1. Returns whether both
// ranks' callbacks had finished when Join returned.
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

// Makes creation fail on rank 1: in its backend factory if `in_backend`, and
// otherwise by an exception from `publish`. Returns the status of Join.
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

// Has process i claim the rank and world size in `placements[i]`, whatever its
// environment says. Returns the status of Join.
absl::Status JoinAs(const Rank& rank,
                    const std::vector<c10d::Placement>& placements,
                    absl::Duration timeout) {
  const c10d::Placement placement = placements[rank.index()];
  return rank
      .Join(
          {.timeout = timeout, .rank = placement.rank, .size = placement.size})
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
  // Kill a rank 0 that has announced a rendezvous attempt, and note the prefix
  // of that attempt's keys.
  std::string stale_attempt;
  {
    const Ranks killed(one_process, JoinAs, {{0, 2}}, kPatience);
    ASSERT_OK_AND_ASSIGN(const std::string announcement,
                         store->Get("tandem/default/round"));
    stale_attempt =
        "tandem/default/" + announcement.substr(0, announcement.find(' '));
  }
  // The new rank 1 completes the dead leader's attempt, but must not trust its
  // result. It has to join the attempt of the new rank 0 instead.
  Ranks follower(one_process, JoinAs, {{1, 2}}, kPatience);
  ASSERT_OK(store->Get(stale_attempt + "/gate/0/verdict"));
  EXPECT_THAT(RunRanks(one_process, JoinAs, {{0, 2}}, kPatience), Each(IsOk()));
  EXPECT_OK(follower.outcome(0));
}

// Keeps a group open until the test opens the latch "release", and returns the
// status of a barrier after that.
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

// Has rank 0, which hosts the store, close the group at once. Rank 1 connects
// to the store a little later, and returns the result of adding 1 to a new key.
absl::StatusOr<int64_t> UseTheStoreAfterItsHostCloses(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  if (rank.index() == 0) {
    TANDEM_RETURN_IF_ERROR(group.Close());
    return 0;
  }
  // Give rank 0 time to shut the store down, if it wrongly would.
  absl::SleepFor(absl::Milliseconds(100));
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
  EXPECT_THAT(RunRanks(options, UseTheStoreAfterItsHostCloses),
              ElementsAre(IsOk(), IsOkAndHolds(1)));
}

// Edits the environment and joins. An edit "NAME=value" sets a variable, and
// "NAME" unsets it. Returns the size of the group.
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
  // SLURM_NTASKS alone does not mean that srun started this process.
  EXPECT_THAT(join({"RANK", "WORLD_SIZE", "SLURM_PROCID=0", "SLURM_NTASKS=4"}),
              invalid("start this program with a launcher"));
  EXPECT_THAT(join({"RANK", "WORLD_SIZE", "PMI_RANK=0", "PMI_SIZE=1",
                    "SLURM_PROCID=3", "SLURM_STEP_NUM_TASKS=4"}),
              IsOkAndHolds(1));
}

// Has rank 1 close the group in its `publish` callback. Returns the status of
// Join.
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

// Has rank 1 exit in its `publish` callback. The others return the status of
// Join.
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

  // A death earlier on: two of three ranks arrive, and rank 1 is killed while
  // they wait for the third. The store's count of arrivals says when.
  Ranks early(2, JoinAs, {{0, 3}, {1, 3}}, kPatience);
  ASSERT_OK_AND_ASSIGN(const std::string announcement,
                       early.store()->Get("tandem/default/round"));
  const std::string arrivals = "tandem/default/" +
                               announcement.substr(0, announcement.find(' ')) +
                               "/gate/0/count";
  while (early.store()->Add(arrivals, 0).value_or(2) < 2) {
    std::this_thread::yield();
  }
  early.Kill(1);
  EXPECT_THAT(early.outcome(0), named);
}

// Limits the size of files to 64 MiB and new address space to 2 GiB, under
// which a default group and allocator must work. Returns the status of creating
// a group whose shared pool of 1 GiB exceeds the limit on files.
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
