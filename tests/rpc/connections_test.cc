// Tests jobs that are large enough for most workers to have no link to each
// other: how many links they make, and that news gets through without more.

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <memory>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "tandem/c10d/algorithms/topology.h"
#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;

// The smallest job of two equal blocks: ranks 0 to 4, and 5 to 9. A worker's
// neighbours are its block, and the rank at its own place in the other block.
constexpr int kTwoBlocks = 10;

// Returns whether `fd` is a connection to or from a connector's local socket.
bool IsLocalLink(int fd) {
  sockaddr_un own = {};
  sockaddr_un peer = {};
  socklen_t own_length = sizeof(own);
  socklen_t peer_length = sizeof(peer);
  const auto is_connector = [](const sockaddr_un& address) {
    return address.sun_family == AF_UNIX &&
           std::string_view(address.sun_path + 1).starts_with("tandem/");
  };
  return getsockname(fd, reinterpret_cast<sockaddr*>(&own), &own_length) == 0 &&
         getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &peer_length) ==
             0 &&
         (is_connector(own) || is_connector(peer));
}

// Returns to how many processes this one has an open link. A call that has lost
// a tie may not be closed yet, so it does not count sockets.
int CountOpenLinks() {
  std::set<pid_t> peers;
  for (int fd = 0; fd < 256; ++fd) {
    ucred peer = {};
    socklen_t length = sizeof(peer);
    if (IsLocalLink(fd) &&
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0) {
      peers.insert(peer.pid);
    }
  }
  return static_cast<int>(peers.size());
}

// Returns how many links this process's agent has ever connected. Each leaves
// two pools, which last as long as the agent.
int CountLinksEverMade() {
  int pools = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    const std::string target = std::filesystem::read_symlink(entry, ignored);
    pools += target.starts_with("/memfd:tandem-pool") ? 1 : 0;
  }
  return (pools + 1) / 2;
}

// Blocks until all ranks have called this with the same `name`.
absl::Status Meet(const Rank& rank, const std::string& name) {
  return rank.store()->Barrier(name, rank.size(), kPatience);
}

// Has each worker call the one seven ranks on, which is never a neighbour.
// Returns its open links when idle, after the calls and after Shutdown, and
// then all that it has made.
absl::StatusOr<std::vector<int>> CountLinksAtEachStage(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  agent->Start();
  std::vector<int> counts = {CountOpenLinks()};
  TANDEM_RETURN_IF_ERROR(Meet(rank, "idle"));
  TANDEM_RETURN_IF_ERROR(
      agent->Call((rank.index() + 7) % rank.size(), "nothing").Wait());
  TANDEM_RETURN_IF_ERROR(Meet(rank, "called"));
  counts.push_back(CountOpenLinks());
  TANDEM_RETURN_IF_ERROR(agent->Shutdown(kPatience));
  counts.push_back(CountOpenLinks());
  counts.push_back(CountLinksEverMade());
  return counts;
}

TEST(ConnectionsTest, AWorkerConnectsOnlyToNeighboursAndToThoseItTalksTo) {
  ASSERT_EQ(c10d::algorithms::Topology::Flat(24).NeighboursOf(0).size(), 7);
  EXPECT_THAT(RunRanks(24, CountLinksAtEachStage),
              Each(IsOkAndHolds(ElementsAre(7, 9, 0, 9))));
}

// Has each worker start a chain of notifications that hops three ranks at a
// time, and shut down at once. Returns how many hops the worker has served.
absl::StatusOr<int> RelayDuringShutdown(const Rank& rank, bool uses_tcp) {
  std::atomic<int> served = 0;
  TANDEM_ASSIGN_OR_RETURN(const auto agent,
                          rpc::Agent::Create({.always_use_tcp = uses_tcp}));
  const int next = (rank.index() + 3) % rank.size();
  TANDEM_RETURN_IF_ERROR(agent->Register("relay", [&](int hops) {
    ++served;
    return hops > 1 ? agent->Notify(next, "relay", hops - 1) : absl::OkStatus();
  }));
  TANDEM_RETURN_IF_ERROR(agent->Notify(next, "relay", 50));
  TANDEM_RETURN_IF_ERROR(agent->Shutdown(kPatience));
  return served.load();
}

TEST(ConnectionsTest, ShutdownWaitsForChainsAmongWorkersThatAreNotNeighbours) {
  for (const bool uses_tcp : {false, true}) {
    EXPECT_THAT(RunRanks(kTwoBlocks, RelayDuringShutdown, uses_tcp),
                Each(IsOkAndHolds(50)));
  }
}

// Waits in Shutdown, unless this worker is one of the `victims`. Expects to
// have made at most `max_links`.
absl::Status OutliveVictims(const Rank& rank, std::vector<int> victims,
                            int max_links) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
  TANDEM_RETURN_IF_ERROR(Meet(rank, "created"));
  rank.Open("ready " + std::to_string(rank.index()));
  if (std::ranges::count(victims, rank.index()) > 0) return rank.Await("never");
  absl::Status status = agent->Shutdown(kPatience / 4);
  EXPECT_LE(CountLinksEverMade(), max_links);
  return status;
}

// Kills `victims` as if at one instant, and returns what Shutdown returned on
// the other workers.
std::vector<absl::Status> ShutDownWithout(const std::vector<int>& victims,
                                          int max_links) {
  Ranks ranks(kTwoBlocks, OutliveVictims, victims, max_links);
  for (const int victim : victims) {
    EXPECT_OK(ranks.Await("ready " + std::to_string(victim)));
  }
  for (const int victim : victims) ranks.Stop(victim);
  for (const int victim : victims) ranks.Kill(victim);
  std::vector<absl::Status> outcomes;
  for (int rank = 0; rank < kTwoBlocks; ++rank) {
    if (std::ranges::count(victims, rank) == 0) {
      outcomes.push_back(ranks.outcome(rank));
    }
  }
  return outcomes;
}

TEST(ConnectionsTest, ADeathReachesWorkersThatNeverConnectedToTheVictim) {
  // The ring of next ranks adds one link to the five neighbours of ranks 0, 4,
  // 5 and 9.
  EXPECT_THAT(ShutDownWithout({7}, /*max_links=*/6),
              Each(FailsWith(StatusCode::kUnavailable, "worker7.* died")));
}

TEST(ConnectionsTest, AWorkerThatLosesAllItsNeighboursFindsTheOthers) {
  EXPECT_THAT(ShutDownWithout({1, 2, 3, 4, 5}, /*max_links=*/7),
              Each(FailsWith(StatusCode::kUnavailable, "worker1.* died")));
}

// Has rank 0 give up a Shutdown that rank 7 never calls, and returns the ranks
// that it blames.
absl::StatusOr<std::vector<int>> BlameForShutdown(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(auto agent, rpc::Agent::Create());
  TANDEM_RETURN_IF_ERROR(Meet(rank, "created"));
  if (rank.index() == 7) {
    TANDEM_RETURN_IF_ERROR(rank.Await("gave up"));
    return std::vector<int>();
  }
  const absl::Status status =
      agent->Shutdown(rank.index() == 0 ? absl::Milliseconds(200) : kPatience);
  if (rank.index() == 0) {
    rank.Open("gave up");
  } else {
    EXPECT_THAT(status, FailsWith(StatusCode::kUnavailable, "worker0"));
  }
  return c10d::RanksAtFault(status);
}

TEST(ConnectionsTest, ShutdownNamesAWorkerThatIsNotANeighbour) {
  const auto outcomes = RunRanks(kTwoBlocks, BlameForShutdown);
  EXPECT_THAT(outcomes, Each(IsOk()));
  EXPECT_THAT(outcomes[0], IsOkAndHolds(Contains(7)));
}

// Has all ranks but 7 give up their Shutdown at about the same time, so that
// each hears of others leaving just before its own timeout.
absl::Status GiveUpShutdownTogether(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(auto agent, rpc::Agent::Create());
  TANDEM_RETURN_IF_ERROR(Meet(rank, "created"));
  absl::Status status;
  if (rank.index() != 7) status = agent->Shutdown(absl::Seconds(2));
  TANDEM_RETURN_IF_ERROR(Meet(rank, "gave up"));
  return status;
}

TEST(ConnectionsTest, WorkersThatGiveUpTogetherAllNameTheLateOne) {
  const auto outcomes = RunRanks(kTwoBlocks, GiveUpShutdownTogether);
  for (int rank = 0; rank < kTwoBlocks; ++rank) {
    if (rank == 7) continue;
    EXPECT_EQ(c10d::RanksAtFault(outcomes[rank]), std::vector{7})
        << outcomes[rank];
  }
}

// Registers the functions of the remaining tests:
//   append   adds a number to a list, and returns the list
//   tensor   returns a tensor that is large enough to be a blob
//   reach    returns once the given worker is serving
void RegisterHandlers(Worker& worker) {
  worker.Register("append",
                  [list = std::make_shared<std::vector<int>>()](int value) {
                    list->push_back(value);
                    return *list;
                  });
  worker.Register("tensor",
                  [] { return Tensor::Zeros({1 << 16}, DType::kUInt8); });
  worker.Register("reach", [client = rpc::Client(worker.agent())](int other) {
    return client.Call<int>(other, "count contexts");
  });
}

TEST(ConnectionsTest, FramesKeepTheirOrderWhileTheLinkIsBeingMade) {
  Job job = StartJob<RegisterHandlers>({.size = kTwoBlocks, .threads = 1});
  ASSERT_OK(job->Call<int>(2, "reach", 7).Wait());
  job.Stop(7);
  std::vector<int> expected(100);
  std::iota(expected.begin(), expected.end(), 0);
  std::vector<Future<std::vector<int>>> lists;
  for (const int value : expected) {
    if (value == 50) job.Resume(7);
    lists.push_back(job->Call<std::vector<int>>(7, "append", value));
  }
  EXPECT_THAT(lists.back().Wait(), IsOkAndHolds(expected));
}

// Returns the line of /proc/self/maps for the mapping that holds `address`.
std::string MappingOf(const void* address) {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const uintptr_t end =
        std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (wanted < end) return line;
  }
  return "";
}

TEST(ConnectionsTest, ALinkThatIsMadeOnFirstUseGetsItsPools) {
  const Job job = StartJob<RegisterHandlers>({.size = kTwoBlocks});
  // The offer of the pool precedes this reply, and its answer the next request.
  ASSERT_OK(job->Call<Tensor>(7, "tensor").Wait());
  ASSERT_OK_AND_ASSIGN(const Tensor tensor,
                       job->Call<Tensor>(7, "tensor").Wait());
  EXPECT_THAT(MappingOf(tensor.storage().data()),
              ::testing::HasSubstr("tandem-pool"));
}

}  // namespace
}  // namespace tandem::test
