// Tests the algorithms as data: all ranks' plans run in one process, through
// the real executor, on a network that buffers nothing and delays links at
// random.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "tandem/c10d/algorithms/planner.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tools/simulate/collective_call.h"
#include "tandem/tools/simulate/simulated_group.h"
#include "tandem/tools/simulate/survey.h"

namespace tandem::c10d::algorithms {
namespace {

using simulate::CollectiveCall;
using simulate::SimulatedGroup;
using test::FailsWith;
using test::IsOk;
using ::testing::Each;
using ::testing::ElementsAre;

// Returns the topology that has a rank for each letter of `layout`, which names
// its host. The letters must first appear in alphabetical order.
Topology OnHosts(const std::string& layout) {
  std::vector<int> host_of;
  for (const char host : layout) host_of.push_back(host - 'a');
  return Topology::ByHost(host_of);
}

// Topologies with one level and with several, and with spares at level 0, at
// level 1, and at both.
std::vector<Topology> Topologies() {
  std::vector<Topology> all = {Topology::AllPairs(11)};
  for (const int ranks : {1, 2, 3, 8, 9, 16, 19, 35}) {
    all.push_back(Topology::Flat(ranks));
  }
  for (const char* layout : {"aaa", "aabb", "abbb", "abacb", "aabbbbbccc",
                             "aabbccddeeffgghhii", "abcdefghiaaiib"}) {
    all.push_back(OnHosts(layout));
  }
  return all;
}

void ExpectRight(SimulatedGroup& group, int ranks,
                 const CollectiveCall::Shape& shape) {
  SCOPED_TRACE(absl::StrFormat("%s of %d on %d ranks, root %d, uneven %d",
                               NameOf(shape.kind), shape.count, ranks,
                               shape.root, shape.is_uneven));
  CollectiveCall call(ranks, shape);
  ASSERT_THAT(group.Run(call.operations()).statuses, Each(IsOk()));
  for (int rank = 0; rank < ranks; ++rank) ASSERT_EQ(call.Check(rank), "");
}

// Calls `visit` with each form of each collective that has data, with `count`
// elements in the tensor or in each part.
void ForEachShape(
    int ranks, size_t count, bool every_root,
    const std::function<void(const CollectiveCall::Shape&)>& visit) {
  for (auto kind = OpKind::kBroadcast; kind <= OpKind::kAllToAll;
       kind = static_cast<OpKind>(static_cast<int>(kind) + 1)) {
    const bool has_root = kind == OpKind::kBroadcast ||
                          kind == OpKind::kReduce || kind == OpKind::kGather ||
                          kind == OpKind::kScatter;
    for (int root = has_root && !every_root ? ranks - 1 : 0;
         root < (has_root ? ranks : 1); ++root) {
      visit({kind, count, root});
      if (kind > OpKind::kReduce) visit({kind, count, root, true});
    }
  }
}

TEST(TopologyTest, NeighboursAreMutualAndFew) {
  for (int ranks = 1; ranks < 140; ranks += ranks < 40 ? 1 : 11) {
    const Topology topology = Topology::Flat(ranks);
    std::vector<std::vector<int>> neighbours(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      neighbours[rank] = topology.NeighboursOf(rank);
      ASSERT_LE(neighbours[rank].size(), std::log2(ranks) + 5);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      for (const int peer : neighbours[rank]) {
        ASSERT_EQ(std::ranges::count(neighbours[peer], rank), 1);
      }
    }
  }
  EXPECT_THAT(Topology::Flat(12).NeighboursOf(7),
              ElementsAre(6, 8, 9, 10, 11, 1));
  EXPECT_EQ(Topology::Flat(32768).NeighboursOf(12345).size(), 19);
}

TEST(AlgorithmsTest, EveryCollectiveIsRightFromEveryRoot) {
  for (const Topology& topology : Topologies()) {
    const int ranks = topology.ranks();
    SimulatedGroup group(topology, /*seed=*/ranks);
    const auto expect_right = [&](const CollectiveCall::Shape& shape) {
      ExpectRight(group, ranks, shape);
    };
    ForEachShape(ranks, 0, /*every_root=*/false, expect_right);
    ForEachShape(ranks, 3, /*every_root=*/ranks < 20, expect_right);
    // These are too large for a header, and have parts too large to pack.
    ForEachShape(ranks, ranks < 20 ? 4500 : 2100, ranks < 6, expect_right);
    if (HasFailure()) return;
  }
}

// There are more chunks than stages, so scratch memory is reused.
TEST(AlgorithmsTest, TensorsOfManyChunksAreRight) {
  for (const Topology& topology : {Topology::Flat(2), OnHosts("abacb")}) {
    const int ranks = topology.ranks();
    SimulatedGroup group(topology, /*seed=*/1);
    ForEachShape(ranks, 1'200'007, false, [&](CollectiveCall::Shape shape) {
      if (shape.kind > OpKind::kReduce) shape.count /= ranks;
      ExpectRight(group, ranks, shape);
    });
  }
}

TEST(AlgorithmsTest, ScratchMemoryDoesNotGrowWithTheTensor) {
  Planner planner(std::make_shared<Topology>(Topology::Flat(64)), 5,
                  /*message_bytes=*/256 << 10);
  // A plan never touches the data.
  const Bytes tensor(nullptr, size_t{1} << 30);
  const Plan& plan = planner.PlanCollective(
      {.signature = {.count = tensor.size() / 4, .kind = OpKind::kAllReduce},
       .rank = 5,
       .ranks = 64,
       .input = tensor,
       .output = tensor});
  size_t bytes = 0;
  for (const size_t buffer : plan.scratch_bytes) bytes += buffer;
  EXPECT_LT(bytes, 48 << 20);
}

std::vector<std::string> BytesOfOutputs(CollectiveCall& call) {
  std::vector<std::string> outputs;
  for (const Operation& operation : call.operations()) {
    outputs.emplace_back(reinterpret_cast<const char*>(operation.output.data()),
                         operation.output.size());
  }
  return outputs;
}

// Runs a reduction of `kind` in which element i of each rank's input, or of
// each of its parts, is `value(rank, i)`. Returns the bytes of each rank's
// output.
template <typename T>
std::vector<std::string> ReduceValues(
    const Topology& topology, OpKind kind, ReduceOp op, size_t count,
    const std::function<T(int, size_t)>& value) {
  CollectiveCall call(
      topology.ranks(),
      {.kind = kind, .count = count, .dtype = DTypeOf<T>(), .op = op});
  for (const Operation& operation : call.operations()) {
    for (size_t i = 0; i < operation.input.size() / sizeof(T); ++i) {
      const T element = value(operation.rank, i % count);
      std::memcpy(&operation.input[i * sizeof(T)], &element, sizeof(T));
    }
  }
  EXPECT_THAT(SimulatedGroup(topology, 0).Run(call.operations()).statuses,
              Each(IsOk()));
  return BytesOfOutputs(call);
}

template <typename T>
T ElementAt(const std::string& bytes, size_t index) {
  T element;
  std::memcpy(&element, &bytes[index * sizeof(T)], sizeof(T));
  return element;
}

TEST(AlgorithmsTest, TheBitsDependOnNeitherTheSizeNorTheCollective) {
  constexpr size_t kPeriod = 37;
  // The sum of these differs with nearly every order of the additions.
  const auto value = [](int rank, size_t i) {
    return std::ldexp(std::sin(static_cast<float>(rank * 100 + i % kPeriod)),
                      static_cast<int>((rank * 7 + i % kPeriod) % 12));
  };
  for (const Topology& topology :
       {Topology::Flat(5), Topology::Flat(19), OnHosts("abacb")}) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage}) {
      const auto reduce = [&](OpKind kind, size_t periods) {
        return ReduceValues<float>(topology, kind, op, periods * kPeriod,
                                   value);
      };
      const std::string once = reduce(OpKind::kAllReduce, 1)[0];
      std::string many;
      for (int i = 0; i < 300; ++i) many += once;
      EXPECT_THAT(reduce(OpKind::kAllReduce, 1), Each(once));
      EXPECT_THAT(reduce(OpKind::kReduceScatter, 1), Each(once));
      EXPECT_EQ(reduce(OpKind::kReduce, 1)[0], once);
      EXPECT_TRUE(reduce(OpKind::kAllReduce, 300) ==
                  std::vector(topology.ranks(), many));
      EXPECT_TRUE(reduce(OpKind::kReduce, 300)[0] == many);
    }
  }
}

TEST(AlgorithmsTest, HalfPrecisionIsRoundedOnlyOnce) {
  // In bfloat16, 256 + 1 is 256. The ones add up to 4 only across all levels.
  const auto value = [](int rank, size_t /*i*/) {
    return BFloat16::FromFloat(rank == 0 ? 256 : rank % 8 == 1 ? 1 : 0);
  };
  for (const size_t count : {1, 5000}) {
    for (const std::string& output :
         ReduceValues<BFloat16>(Topology::Flat(32), OpKind::kAllReduce,
                                ReduceOp::kSum, count, value)) {
      ASSERT_EQ(ElementAt<BFloat16>(output, count - 1).ToFloat(), 260);
    }
  }
}

TEST(AlgorithmsTest, AnAverageIsRightThoughItsSumOverflows) {
  const Topology topology = Topology::Flat(19);
  for (const size_t count : {2, 3000}) {
    // Only the last two ranks can tell that the first element needs wide sums.
    // The others would be lost by scaling down.
    constexpr float kTiny = std::numeric_limits<float>::denorm_min();
    const auto floats = [](int rank, size_t i) {
      return i > 0 ? kTiny : rank >= 17 ? 0x1.3p127F : 0;
    };
    for (const std::string& output : ReduceValues<float>(
             topology, OpKind::kAllReduce, ReduceOp::kAverage, count, floats)) {
      ASSERT_EQ(ElementAt<float>(output, 0), 0x1p124F);
      ASSERT_EQ(ElementAt<float>(output, count - 1), kTiny);
    }
    const auto integers = [](int rank, size_t /*i*/) {
      return INT64_MAX - rank;
    };
    for (const std::string& output :
         ReduceValues<int64_t>(topology, OpKind::kAllReduce, ReduceOp::kAverage,
                               count, integers)) {
      ASSERT_EQ(ElementAt<int64_t>(output, count - 1), INT64_MAX - 9);
    }
  }
}

TEST(AlgorithmsTest, HybridSendsEachByteBetweenTwoHostsOnceFromEveryRank) {
  constexpr size_t kBytes = 1 << 20;
  // What one host must send, as a part of the whole tensor.
  for (const auto& [kind, part] : {std::pair{OpKind::kAllReduce, 1.0},
                                   {OpKind::kAllGather, 0.5},
                                   {OpKind::kReduceScatter, 0.5},
                                   {OpKind::kBroadcast, 1.0}}) {
    SimulatedGroup group(OnHosts("aabb"));
    ExpectRight(group, 4, {kind, kBytes / (kind > OpKind::kReduce ? 16 : 4)});
    for (const int rank : {0, 1}) {
      size_t bytes = 0;
      for (const auto& [peer, sent] : group.network().cost(rank).bytes_sent) {
        bytes += peer >= 2 ? sent : 0;
      }
      EXPECT_NEAR(bytes, part * kBytes / 2, 1000) << NameOf(kind);
    }
  }
}

TEST(AgreementTest, AnyTwoCollectivesNameTheRankThatDiffersAndWriteNothing) {
  for (const Topology& topology :
       {Topology::Flat(3), Topology::Flat(9), OnHosts("abacb")}) {
    const int ranks = topology.ranks();
    std::vector<CollectiveCall::Shape> shapes = {{OpKind::kBarrier, 0}};
    for (const size_t count : {2, 2100}) {
      ForEachShape(ranks, count, false,
                   [&](const CollectiveCall::Shape& shape) {
                     if (!shape.is_uneven) shapes.push_back(shape);
                   });
    }
    int victim = 0;
    for (const auto& usual_shape : shapes) {
      CollectiveCall usual(ranks, usual_shape);
      const std::vector<std::string> outputs_before = BytesOfOutputs(usual);
      for (const auto& other_shape : shapes) {
        if (&other_shape == &usual_shape) continue;
        victim = (victim + 1) % ranks;
        CollectiveCall other(ranks, other_shape);
        std::vector operations(usual.operations().begin(),
                               usual.operations().end());
        operations[victim] = other.operations()[victim];
        for (const absl::Status& status :
             SimulatedGroup(topology, victim).Run(operations).statuses) {
          ASSERT_TRUE(absl::IsFailedPrecondition(status)) << status;
          ASSERT_EQ(RanksAtFault(status), std::vector{victim});
        }
        ASSERT_TRUE(BytesOfOutputs(usual) == outputs_before);
      }
    }
  }
}

TEST(AgreementTest, TheDigestsOfAnAllToAllMustCancelOverAllRanks) {
  for (const Topology& topology : {Topology::Flat(3), Topology::Flat(19)}) {
    for (const uint64_t error : {0, 1}) {
      CollectiveCall call(topology.ranks(), {OpKind::kAllToAll, 4, 0, true});
      call.operations().front().signature.count = 77 + error;
      call.operations().back().signature.count = -77;
      const auto statuses =
          SimulatedGroup(topology).Run(call.operations()).statuses;
      if (error == 0) {
        EXPECT_THAT(statuses, Each(IsOk()));
      } else {
        EXPECT_THAT(statuses,
                    Each(FailsWith(absl::StatusCode::kFailedPrecondition,
                                   "disagree on the counts")));
      }
    }
  }
}

TEST(SurveyTest, MismatchesAndKillsAreNamedOnEveryTopology) {
  for (const Topology& topology : Topologies()) {
    for (const simulate::Trial& trial :
         simulate::RunSurvey(topology, /*faults=*/4, topology.ranks()).trials) {
      EXPECT_EQ(trial.error, "")
          << topology.ranks() << " ranks: " << trial.name;
    }
  }
}

}  // namespace
}  // namespace tandem::c10d::algorithms
