// Tests groups in containers and virtual machines: without pidfd_open, on
// machines cloned from one snapshot, and with variables that a script has set.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/allocator/sharing.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/core/os/process.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/groups/creation/system_calls.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::Member;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

// With pidfd_open failing with `error_number`, uses a group, an RPC agent and a
// shared block. Rank 1 then exits, and rank 0 returns the error of a subgroup
// that needs it.
absl::Status WorkWithoutPidfdOpen(const Rank& rank, int error_number) {
  EXPECT_TRUE(ForbidPidfdOpen(error_number));
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const auto members, group.members());
  EXPECT_FALSE(members[rank.index()].SeesDead(members[1 - rank.index()]));

  TANDEM_ASSIGN_OR_RETURN(const auto agent, c10d::rpc::Agent::Create({}));
  TANDEM_RETURN_IF_ERROR(
      agent->Register("import", [](const std::string& handle) {
        return allocator::Import(handle).status();
      }));
  agent->Start();
  TANDEM_ASSIGN_OR_RETURN(
      const auto shareable,
      allocator::CachingAllocator::Create(Device::Cpu(),
                                          {.memory = MemoryKind::kShareable}));
  TANDEM_ASSIGN_OR_RETURN(const Storage block, shareable.Allocate(4096));
  TANDEM_ASSIGN_OR_RETURN(const auto offer, shareable.Export(block).Wait());
  TANDEM_RETURN_IF_ERROR(
      agent->Call(1 - rank.index(), "import", offer.handle()).Wait());
  TANDEM_RETURN_IF_ERROR(agent->Shutdown());

  if (rank.index() == 1) _exit(1);
  absl::Status status = group.Subgroup({0, 1}).status();
  // Rank 1 stays a zombie, because the test is waiting for this rank.
  const Deadline deadline = Deadline::After(absl::Seconds(5));
  while (!members[0].SeesDead(members[1]) && !deadline.Expired()) {
    std::this_thread::yield();
  }
  EXPECT_TRUE(members[0].SeesDead(members[1]));
  return status;
}

absl::Status LaunchWithoutPidfdOpen(const Rank& /*rank*/, int error_number) {
  EXPECT_TRUE(ForbidPidfdOpen(error_number));
  return c10d::Launch(
      {.command = {"sh", "-c", "[ $RANK = 0 ] && exec sleep 60; exit 3"}});
}

TEST(ContainerTest, NothingNeedsPidfdOpen) {
  for (const int error_number : {ENOSYS, EPERM}) {
    EXPECT_THAT(Ranks(2, WorkWithoutPidfdOpen, error_number).outcome(0),
                FailsWith(StatusCode::kUnavailable, "rank 1 .* died"));
    EXPECT_THAT(RunRanks(1, LaunchWithoutPidfdOpen, error_number),
                Each(FailsWith(StatusCode::kUnavailable,
                               "rank 1 .* exited with code 3")));
  }
}

TEST(ContainerTest, APidIsExaminedOnlyOnTheSameHost) {
  ASSERT_OK_AND_ASSIGN(Process child, Process::Spawn({{"sleep", "60"}}));
  const Member self = Member::ThisProcess(0);
  Member local = self;
  local.pid = child.pid();
  // Nothing proves that a member with another network is on this machine.
  Member remote = local;
  remote.network_id = "other";

  EXPECT_FALSE(self.SeesStopped(local) || self.SeesDead(local));
  child.Stop();
  EXPECT_TRUE(self.SeesStopped(local));
  EXPECT_FALSE(self.SeesStopped(remote));
  child.Signal(SIGKILL);
  child.Wait(Deadline::Never());
  EXPECT_TRUE(self.SeesDead(local));
  EXPECT_FALSE(self.SeesDead(remote));
}

// Puts rank i on cloned machine `machines[i]`, and runs a large allreduce on a
// subgroup of all ranks. Returns the backend's name, the lowest rank on each
// rank's host, and the sum of the ranks.
absl::StatusOr<std::tuple<std::string, std::vector<int>, int>> ReduceOnClones(
    const Rank& rank, const std::vector<int>& machines) {
  MoveToClonedMachine(machines[rank.index()]);
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup parent,
                          rank.Join({.creation_timeout = absl::Seconds(20)}));
  TANDEM_ASSIGN_OR_RETURN(const auto group, parent.Split(0));
  std::vector<int> values(10'000, rank.index());
  TANDEM_RETURN_IF_ERROR(
      group->AllReduce(Tensor::Borrow(absl::MakeSpan(values))).Wait());
  TANDEM_ASSIGN_OR_RETURN(const auto members, group->members());
  std::vector<int> leaders;
  leaders.reserve(members.size());
  for (const Member& member : members) {
    leaders.push_back(std::ranges::find_if(members, [&](const Member& other) {
                        return other.IsLocalTo(member);
                      })->rank);
  }
  return std::tuple(std::string(group->backend_name()), leaders, values.back());
}

TEST(ClonedMachineTest, RanksShareAHostOnlyIfTheyReachEachOther) {
  RanksOptions options(5);
  options.environment["GLOO_SOCKET_IFNAME"] = "lo";
  Ranks ranks(options, ReduceOnClones, {0, 1, 2, 1, 0});
  EXPECT_THAT(
      ranks.outcomes(),
      Each(IsOkAndHolds(FieldsAre("hybrid", ElementsAre(0, 1, 2, 1, 0), 10))));
  EXPECT_THAT(ranks.store()->NumKeys(), IsOkAndHolds(0));
}

absl::StatusOr<std::string> NameTheBackend(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  return std::string(group.backend_name());
}

TEST(VariablesTest, WhitespaceAroundAValueIsIgnored) {
  const std::string folder = ::testing::TempDir() + UniqueId();
  for (const char* interface : {" lo , other\r", " \r"}) {
    RanksOptions options(1);
    options.environment = {{"TANDEM_BACKEND", " gloo\r"},
                           {"GLOO_SOCKET_IFNAME", interface},
                           {"TANDEM_FLIGHT_RECORD_DIR", folder + "\r\n"}};
    EXPECT_THAT(RunRanks(options, NameTheBackend), Each(IsOkAndHolds("gloo")));
  }
  EXPECT_TRUE(std::filesystem::remove(folder));
}

}  // namespace
}  // namespace tandem::test
