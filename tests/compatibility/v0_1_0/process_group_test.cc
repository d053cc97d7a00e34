// Uses what //c10d, its process groups, its backends and its launcher declared
// in release 0.1.0. The functions that take a test::Rank run in processes of
// their own, where a failed expectation becomes the rank's error.

#include "tandem/c10d/process_group.h"

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/c10d/c10d.h"
#include "tandem/c10d/gloo/gloo.h"
#include "tandem/c10d/hybrid/hybrid.h"
#include "tandem/c10d/launch.h"
#include "tandem/c10d/launcher_environment.h"
#include "tandem/c10d/network_options.h"
#include "tandem/c10d/peer_op.h"
#include "tandem/c10d/shm/shm.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

using c10d::ProcessGroup;

// Waits for `operation`, and then checks the elements of `tensor`.
::testing::AssertionResult Gives(const Future<>& operation,
                                 const Tensor& tensor,
                                 const std::vector<float>& expected) {
  const absl::Status status = operation.Wait();
  return status.ok() ? Holds(tensor, expected) : Succeeds(status);
}

// Runs each collective that reduces nothing, on two ranks. `optional` is empty,
// or is the stream.
template <typename... Optional>
void RunCollectives(const ProcessGroup& group, const Optional&... optional) {
  const bool is_root = group.rank() == 0;
  const float own = is_root ? 1 : 2;
  const std::vector<int64_t> ones = {1, 1};
  const ProcessGroup::Counts counts = ones;
  const Tensor part = Floats({own});
  const Tensor whole = Floats({own, 10 * own});
  // `one` and `two` put a new tensor in `out`, so that no check sees the result
  // of an earlier collective.
  Tensor out;
  const auto one = [&]() -> const Tensor& { return out = Floats({own}); };
  const auto two = [&]() -> const Tensor& { return out = Floats({0, 0}); };

  EXPECT_TRUE(Gives(group.Broadcast(one(), 0, optional...), out, {1}));
  EXPECT_TRUE(Gives(group.AllGather(part, two(), optional...), out, {1, 2}));
  EXPECT_TRUE(
      Gives(group.AllGather(part, two(), counts, optional...), out, {1, 2}));
  const std::vector<float> gathered = {is_root ? 1.0F : 0, is_root ? 2.0F : 0};
  EXPECT_TRUE(Gives(group.Gather(part, two(), 0, optional...), out, gathered));
  EXPECT_TRUE(
      Gives(group.Gather(part, two(), 0, counts, optional...), out, gathered));
  const float scale = is_root ? 1 : 10;  // Of this rank's part of `whole`.
  EXPECT_TRUE(
      Gives(group.Scatter(whole, one(), 1, optional...), out, {2 * scale}));
  EXPECT_TRUE(Gives(group.Scatter(whole, one(), 1, counts, optional...), out,
                    {2 * scale}));
  EXPECT_TRUE(Gives(group.AllToAll(whole, two(), optional...), out,
                    {scale, 2 * scale}));
  EXPECT_TRUE(Gives(group.AllToAll(whole, two(), counts, counts, optional...),
                    out, {scale, 2 * scale}));
  EXPECT_TRUE(Succeeds(group.Barrier(optional...)));
}

// Runs each reduction on two ranks that hold 1 and 2, whose reduction must be
// `result`. `optional` is empty, or is the operation and the stream.
template <typename... Optional>
void RunReductions(const ProcessGroup& group, float result,
                   const Optional&... optional) {
  const float own = group.rank() == 0 ? 1 : 2;
  const std::vector<int64_t> counts = {1, 1};
  const Tensor whole = Floats({own, own});
  Tensor out;
  const auto one = [&]() -> const Tensor& { return out = Floats({own}); };

  EXPECT_TRUE(Gives(group.AllReduce(one(), optional...), out, {result}));
  EXPECT_TRUE(
      Gives(group.AllReduce({Floats({0}), one()}, optional...), out, {result}));
  EXPECT_TRUE(Gives(group.Reduce(one(), 0, optional...), out,
                    {group.rank() == 0 ? result : own}));
  EXPECT_TRUE(
      Gives(group.ReduceScatter(whole, one(), optional...), out, {result}));
  EXPECT_TRUE(Gives(group.ReduceScatter(whole, one(), counts, optional...), out,
                    {result}));
}

// Sends to the other of two ranks, and receives from it, in each way.
void RunTransfers(const ProcessGroup& group) {
  const int peer = 1 - group.rank();
  const ProcessGroup::MaybeStream stream = Stream();
  const Tensor sent = Floats({7});
  const Future<> sends =
      JoinAll({group.Send(sent, peer), group.Send(sent, peer, 1, stream),
               group.Send(sent, peer), group.Send(sent, peer, 2)});
  const Tensor received = Floats({0, 0, 0, 0, 0, 0, 0});
  const auto slot = [&](int i) { return received.Slice(0, i, i + 1).value(); };
  int sender = -1;
  EXPECT_TRUE(Succeeds(group.Recv(slot(0), peer)));
  EXPECT_TRUE(Succeeds(group.Recv(slot(1), peer, 1, stream)));
  EXPECT_TRUE(Succeeds(group.RecvFromAny(slot(2), nullptr)));
  EXPECT_TRUE(Succeeds(group.RecvFromAny(slot(3), &sender, 2, stream)));
  EXPECT_TRUE(Succeeds(sends));
  EXPECT_EQ(sender, peer);

  using c10d::PeerOp;
  EXPECT_TRUE(Succeeds(
      group.Batch({PeerOp::Recv(slot(4), peer), PeerOp::Send(sent, peer)})));
  EXPECT_TRUE(Succeeds(group.Batch(
      {PeerOp::Recv(slot(5), peer, 3), PeerOp::Send(sent, peer, 3)}, stream)));
  EXPECT_TRUE(Succeeds(
      group.Batch({{slot(6), false, peer, 4},
                   {.tensor = sent, .sends = true, .peer = peer, .tag = 4}})));
  EXPECT_TRUE(Holds(received, {7, 7, 7, 7, 7, 7, 7}));
}

absl::Status RunEveryOperation(const test::Rank& rank) {
  EXPECT_TRUE(c10d::StartedByLauncher());
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, c10d::InitProcessGroup());
  EXPECT_TRUE(group.rank() == rank.index() && group.size() == 2);
  EXPECT_EQ(group.members().value()[1].rank, 1);
  EXPECT_TRUE(group.cores_per_rank() >= 1 &&
              group.allocator().Allocate(1).ok());
  RunCollectives(group);
  EXPECT_EQ(group.num_collectives(), 10);
  EXPECT_EQ(group.flight_record().operations.size(), 10);
  RunCollectives(group, Stream());
  RunReductions(group, /*result=*/3);
  RunReductions(group, /*result=*/2, ReduceOp::kMax, Stream());
  RunTransfers(group);
  return group.Close();
}

TEST(ProcessGroupTest, Operations) {
  for (const absl::Status& outcome : test::RunRanks(2, RunEveryOperation)) {
    EXPECT_TRUE(Succeeds(outcome));
  }
}

absl::Status DeriveGroups(const test::Rank& rank) {
  int published = 0;
  const auto publish = [&](const ProcessGroup&) { ++published; };
  const c10d::InitOptions options = {.timeout = kTimeout,
                                     .publish = publish,
                                     .rank = rank.index(),
                                     .size = rank.size(),
                                     .store = rank.store(),
                                     .name = "parent",
                                     .backend = c10d::ShmBackend(),
                                     .creation_timeout = kTimeout,
                                     .flight_record_folder = ""};
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          c10d::InitProcessGroup(options));
  const c10d::SubgroupOptions sub_options = {.timeout = kTimeout,
                                             .publish = publish,
                                             .name = "child",
                                             .backend = c10d::ShmBackend()};
  EXPECT_EQ(group.Subgroup({1}).value().has_value(), rank.index() == 1);
  EXPECT_EQ(group.Subgroup({1, 0}, sub_options).value()->parent_ranks()[0], 1);
  EXPECT_FALSE(group.Split(std::nullopt).value().has_value());
  EXPECT_EQ(group.Split(0, -rank.index(), sub_options).value()->rank(),
            1 - rank.index());

  // A rank must not fail the group while its peer is still in Split.
  rank.Open("split " + std::to_string(rank.index()));
  TANDEM_RETURN_IF_ERROR(
      rank.Await("split " + std::to_string(1 - rank.index())));
  const c10d::RegroupOptions regroup_options = {
      .patience = kTimeout, .min_size = 2, .publish = publish};
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup survivors,
                          group.Regroup(regroup_options));
  EXPECT_EQ(published, 4);
  return survivors.Barrier().Wait();
}

TEST(ProcessGroupTest, SubgroupsAndRegrouping) {
  for (const absl::Status& outcome : test::RunRanks(2, DeriveGroups)) {
    EXPECT_TRUE(Succeeds(outcome));
  }
}

TEST(ProcessGroupTest, Aborting) {
  const ProcessGroup group = GroupOfOne(c10d::ShmBackend());
  group.Abort("reason");
  EXPECT_TRUE(absl::IsCancelled(group.Barrier().Wait()));
  EXPECT_TRUE(Succeeds(group.Regroup().value().Barrier()));
  EXPECT_TRUE(absl::IsCancelled(group.Close()));
}

// Fails a group, for it to write its flight record.
absl::Status AbortAGroup(const test::Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  group.Abort("reason");
  return group.Close();
}

TEST(ProcessGroupTest, EnvironmentNamesTheFolderForFlightRecords) {
  const std::string folder = ::testing::TempDir() + "flight records";
  std::filesystem::remove_all(folder);
  test::RanksOptions options = 1;
  options.environment["TANDEM_FLIGHT_RECORD_DIR"] = folder;
  EXPECT_TRUE(absl::IsCancelled(test::RunRanks(options, AbortAGroup)[0]));
  EXPECT_FALSE(std::filesystem::is_empty(folder));
}

TEST(ProcessGroupTest, Backends) {
  const auto name_of = [](const c10d::BackendFactory& backend) {
    return std::string(GroupOfOne(backend).backend_name());
  };
  const c10d::ShmOptions shm = {.pool_bytes = 1 << 24};
  const c10d::NetworkOptions network = {.interface = "",
                                        .address = "127.0.0.1"};
  EXPECT_EQ(name_of(c10d::ShmBackend(shm)), "shm");
  EXPECT_EQ(name_of(c10d::GlooBackend()), "gloo");
  EXPECT_EQ(name_of(c10d::GlooBackend({.interface = "lo"})), "gloo");
  EXPECT_EQ(name_of(c10d::HybridBackend()), "hybrid");
  EXPECT_EQ(name_of(c10d::HybridBackend(network, shm)), "hybrid");
  for (const char* name : {"shm", "gloo", "hybrid"}) {
    EXPECT_EQ(name_of(c10d::BackendByName(name).value()), name);
  }
  EXPECT_EQ(name_of(c10d::BackendByName("").value()), "shm");
}

// Launches ranks that check their environment. It runs as a rank itself, since
// Launch needs a process that has started no thread.
absl::Status LaunchShells(const test::Rank& /*rank*/) {
  const c10d::LaunchOptions options = {
      .command = {"sh", "-c", "[ $WORLD_SIZE = 3 ]"},
      .ranks = 3,
      .port = 0,
      .prefix_output = false,
      .keep_going = true,
      .max_killed = 1,
      .grace = absl::Seconds(1)};
  return c10d::Launch(options);
}

TEST(ProcessGroupTest, Launcher) {
  EXPECT_TRUE(Succeeds(test::RunRanks(1, LaunchShells)[0]));
}

}  // namespace
}  // namespace tandem::compatibility
