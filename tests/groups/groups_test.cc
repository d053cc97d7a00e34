// Tests several groups and subgroups in one process, rendezvous through each
// kind of store, and the choice of the address on which Gloo listens.

#include <sys/socket.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "tandem/core/os/unique_id.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Returns the sum of the group's ranks, by an allreduce.
absl::StatusOr<int> SumOfRanks(const ProcessGroup& group) {
  int value = group.rank();
  TANDEM_RETURN_IF_ERROR(
      group.AllReduce(Tensor::Borrow(absl::MakeSpan(&value, 1))).Wait());
  return value;
}

// Creates two groups on the store that rank 0 hosts. Rank 0 closes both, while
// ranks 1 and 2 keep the first open and later create a subgroup of it, for
// which the store must still be there. They return SumOfRanks on that subgroup,
// and rank 0 returns the same value, 1.
absl::StatusOr<int> OpenTwoAndCloseCrosswise(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup first, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup second, rank.Join());
  if (rank.index() == 0) TANDEM_RETURN_IF_ERROR(first.Close());
  TANDEM_RETURN_IF_ERROR(second.Barrier().Wait());
  TANDEM_RETURN_IF_ERROR(second.Close());
  if (rank.index() == 0) return 1;
  // Give rank 0 time to shut the store down, if it wrongly would.
  absl::SleepFor(absl::Milliseconds(50));
  TANDEM_ASSIGN_OR_RETURN(const auto late, first.Subgroup({1, 2}));
  return SumOfRanks(late.value());
}

TEST(GroupsTest, GroupsShareTheStoreThatRankZeroHostsUntilAllHaveLeft) {
  RanksOptions options(3);
  options.rank_zero_hosts = true;
  EXPECT_THAT(RunRanks(options, OpenTwoAndCloseCrosswise),
              Each(IsOkAndHolds(1)));
}

// Splits the group ten times, using and dropping each subgroup. Returns the
// first error, if any.
absl::Status MakeSubgroupsOverAndOver(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  for (int i = 0; i < 10; ++i) {
    TANDEM_ASSIGN_OR_RETURN(const auto part, group.Split(rank.index() % 2));
    TANDEM_RETURN_IF_ERROR(part.value().Barrier().Wait());
  }
  return group.Close();
}

TEST(GroupsTest, SubgroupsLeaveNoKeys) {
  for (const char* backend : {"shm", "gloo"}) {
    RanksOptions options(3);
    options.environment["TANDEM_BACKEND"] = backend;
    Ranks ranks(options, MakeSubgroupsOverAndOver);
    EXPECT_THAT(ranks.outcomes(), Each(IsOk()));
    EXPECT_THAT(ranks.store()->ListKeys(), IsOkAndHolds(IsEmpty()));
  }
}

// Imitates an RPC that arrives as early as it can. Rank 0 sends a request as
// soon as its creation of a subgroup returns. A handler thread of rank 1 then
// needs the subgroup that its slow `publish` callback stores. Returns
// SumOfRanks on the subgroup, or NotFound if it was not yet published.
absl::StatusOr<int> UseAPeersSubgroupAtOnce(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  Promise<ProcessGroup> published;
  const Future<ProcessGroup> seen = published.future();
  absl::StatusOr<int> answer;
  std::jthread handler([&] {
    if (rank.index() == 0 || !rank.Await("request").ok()) return;
    answer = seen.IsReady() ? SumOfRanks(*seen.Wait())
                            : absl::NotFoundError("not published");
  });
  const auto publish = [&](const ProcessGroup& subgroup) {
    if (rank.index() == 1) {
      absl::SleepFor(absl::Milliseconds(100));  // An injected delay.
    }
    published.Set(subgroup);
  };
  TANDEM_ASSIGN_OR_RETURN(const auto subgroup,
                          group.Subgroup({0, 1}, {.publish = publish}));
  if (rank.index() == 0) rank.Open("request");
  handler.join();
  return rank.index() == 0 ? SumOfRanks(subgroup.value()) : answer;
}

TEST(GroupsTest, ASubgroupIsPublishedEverywhereBeforeAnyCreationReturns) {
  EXPECT_THAT(RunRanks(2, UseAPeersSubgroupAtOnce), Each(IsOkAndHolds(1)));
}

// On a group of one, returns the statuses of Subgroup with a rank out of range,
// with a rank listed twice, with no ranks, and after Close.
absl::StatusOr<std::vector<absl::Status>> AskForBadSubgroups(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  std::vector statuses = {group.Subgroup({0, 1}).status(),
                          group.Subgroup({0, 0}).status(),
                          group.Subgroup({}).status()};
  TANDEM_RETURN_IF_ERROR(group.Close());
  statuses.push_back(group.Subgroup({0}).status());
  return statuses;
}

TEST(GroupsTest, BadSubgroupsAreRefused) {
  EXPECT_THAT(RunRanks(1, AskForBadSubgroups)[0],
              IsOkAndHolds(ElementsAre(
                  FailsWith(StatusCode::kInvalidArgument, "1 is not a rank"),
                  FailsWith(StatusCode::kInvalidArgument, "listed twice"),
                  FailsWith(StatusCode::kInvalidArgument, "no rank"),
                  FailsWith(StatusCode::kFailedPrecondition, "closed"))));
}

// Joins through a FileStore at `path`, with no environment, and returns
// SumOfRanks. With `idles`, waits to be killed instead.
absl::StatusOr<int> MeetInAFile(const Rank& rank, const std::string& path,
                                bool idles) {
  clearenv();
  TANDEM_ASSIGN_OR_RETURN(const auto store, c10d::FileStore::Open(path));
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      rank.Join({.rank = rank.index(), .size = rank.size(), .store = store}));
  rank.Open("joined");
  if (idles) TANDEM_RETURN_IF_ERROR(rank.Await("never"));
  return SumOfRanks(group);
}

TEST(GroupsTest, RanksMeetInAFileUnlessAKilledJobLeftIt) {
  const std::string path = ::testing::TempDir() + UniqueId();
  for (int job = 0; job < 2; ++job) {
    EXPECT_THAT(RunRanks(3, MeetInAFile, path, false), Each(IsOkAndHolds(3)));
  }
  // Destroying this temporary kills the job, which leaves its file behind.
  ASSERT_OK(Ranks(2, MeetInAFile, path, true).Await("joined"));
  EXPECT_THAT(RunRanks(2, MeetInAFile, path, false),
              Each(FailsWith(StatusCode::kFailedPrecondition, "left over")));
  std::filesystem::remove(path);
}

TEST(GroupsTest, ThreadsOfOneProcessMeetInMemory) {
  const auto store = std::make_shared<c10d::MemoryStore>();
  const auto join = [&](int rank) {
    ASSERT_OK_AND_ASSIGN(
        const ProcessGroup group,
        c10d::InitProcessGroup({.rank = rank,
                                .size = 2,
                                .store = store,
                                .backend = c10d::GlooBackend()}));
    EXPECT_THAT(SumOfRanks(group), IsOkAndHolds(1));
  };
  const std::jthread other(join, 1);
  join(0);
}

// Joins over Gloo, with rank r given `interface` and `addresses[r]`, either of
// which may be empty. Returns whether this process then has an IPv6 socket.
absl::StatusOr<bool> JoinOverGloo(const Rank& rank,
                                  const std::string& interface,
                                  const std::vector<std::string>& addresses) {
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      rank.Join({.backend =
                     c10d::GlooBackend({interface, addresses[rank.index()]})}));
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  bool uses_ipv6 = false;
  for (int fd = 0; fd < 100; ++fd) {
    sockaddr_storage local = {};
    socklen_t length = sizeof(local);
    getsockname(fd, reinterpret_cast<sockaddr*>(&local), &length);
    uses_ipv6 |= local.ss_family == AF_INET6;
  }
  TANDEM_RETURN_IF_ERROR(group.Barrier().Wait());
  return uses_ipv6;
}

TEST(GlooAddressTest, AnInterfaceOrAnAddressCanBeChosen) {
  const auto invalid = [](const char* pattern) {
    return Each(FailsWith(StatusCode::kInvalidArgument, pattern));
  };
  EXPECT_THAT(RunRanks(2, JoinOverGloo, "lo", {"", ""}),
              Each(IsOkAndHolds(false)));
  EXPECT_THAT(RunRanks(2, JoinOverGloo, "", {"127.0.0.2", "127.0.0.3"}),
              Each(IsOk()));
  EXPECT_THAT(RunRanks(2, JoinOverGloo, "none0", {"", ""}),
              invalid("no interface \"none0\".*lo"));
  EXPECT_THAT(RunRanks(2, JoinOverGloo, "", {"", "0.0.0.0"}),
              invalid("cannot connect to"));

  RanksOptions options(2);
  options.environment["GLOO_SOCKET_IFNAME"] = "none0,lo";
  EXPECT_THAT(RunRanks(options, JoinOverGloo, "", {"", ""}),
              invalid("GLOO_SOCKET_IFNAME: no interface \"none0\""));
  EXPECT_THAT(RunRanks(options, JoinOverGloo, "lo", {"", ""}), Each(IsOk()));
  options.environment["GLOO_SOCKET_IFNAME"] = "lo,none0";
  EXPECT_THAT(RunRanks(options, JoinOverGloo, "", {"", ""}), Each(IsOk()));
}

TEST(GlooAddressTest, Ipv6WorksAndDoesNotMixWithIpv4) {
  if (!c10d::TcpStoreServer::Start("::1").ok()) {
    GTEST_SKIP() << "there is no IPv6";
  }
  EXPECT_THAT(RunRanks(2, JoinOverGloo, "", {"::1", "::1"}),
              Each(IsOkAndHolds(true)));
  EXPECT_THAT(
      RunRanks(2, JoinOverGloo, "", {"::1", "127.0.0.1"}),
      Each(FailsWith(StatusCode::kUnavailable, "IPv4 does not mix with IPv6")));
}

}  // namespace
}  // namespace tandem::test
