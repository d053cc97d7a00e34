// The shm protocol with threads as ranks over one mapping. TSan cannot see
// across processes, so this is where it checks the protocol's ordering.

#include <algorithm>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "tandem/c10d/shm/algorithms/collectives.h"
#include "tandem/c10d/shm/algorithms/staged_collective.h"
#include "tandem/c10d/shm/channel/channel.h"
#include "tandem/c10d/shm/channel/rings.h"
#include "tandem/core/os/memory.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d::shm {
namespace {

constexpr size_t kPoolBytes = 10 << 20;

Mapping NewMemory(size_t bytes) {
  return Mapping::OfFile(CreateMemoryFile("test", bytes)->get()).value();
}

class World {
 public:
  explicit World(int ranks) : memory_(NewMemory(Channel::MemoryBytes(ranks))) {
    std::vector<absl::Span<std::byte>> pools;
    pools.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      pools.emplace_back(pools_.emplace_back(NewMemory(kPoolBytes)).data(),
                         kPoolBytes);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      channels_.push_back(
          std::make_unique<Channel>(memory_.data(), rank, ranks));
      ranks_.push_back(std::make_unique<Collectives>(*channels_.back(), pools));
    }
  }

  Channel& channel(int rank) { return *channels_[rank]; }
  Collectives& rank(int rank) { return *ranks_[rank]; }
  uint32_t* pool(int rank) {
    return reinterpret_cast<uint32_t*>(pools_[rank].data());
  }

 private:
  Mapping memory_;
  std::vector<Mapping> pools_;
  std::vector<std::unique_ptr<Channel>> channels_;
  std::vector<std::unique_ptr<Collectives>> ranks_;
};

// The backend looks only at the tensor, and the root.
Operation OperationOn(OpKind kind, uint32_t* data, size_t count, int root = 0) {
  const Bytes bytes(reinterpret_cast<std::byte*>(data),
                    count * sizeof(uint32_t));
  return {.signature = {.count = count,
                        .root = root,
                        .kind = kind,
                        .dtype_code = static_cast<uint8_t>(DType::kUInt32)},
          .input = bytes,
          .output = bytes};
}

uint32_t ValueAt(int rank, int round, size_t index) {
  return (rank + 1) * 1'000'003 + round * 101 + index * (rank + 7);
}

// All ranks draw the same operations, and each its own placement.
void RunRandomOperations(World& world, int rank, int ranks) {
  constexpr uint32_t kGuard = 0xDEADBEEF;
  std::mt19937 shared(ranks);
  std::mt19937 own(100 + rank);
  std::vector<uint32_t> ordinary(kPoolBytes / sizeof(uint32_t));
  for (int round = 0; round < 150; ++round) {
    const bool spans_in_place_chunks = round < 2;
    const bool reduces = spans_in_place_chunks ? round == 0 : shared() % 3 != 0;
    const size_t count = spans_in_place_chunks
                             ? 1'100'000
                             : shared() % (size_t{1} << (shared() % 18));
    const int root = reduces ? 0 : static_cast<int>(shared() % ranks);
    const bool all_pooled = shared() % 3 == 0 || spans_in_place_chunks;
    uint32_t* data =
        (all_pooled || own() % 2 == 0 ? world.pool(rank) : ordinary.data()) +
        (own() % 2 == 0 ? 1024 : 1 + own() % 3000);
    for (size_t i = 0; i < count; ++i) data[i] = ValueAt(rank, round, i);
    data[-1] = data[count] = kGuard;

    const Operation operation = OperationOn(
        reduces ? OpKind::kAllReduce : OpKind::kBroadcast, data, count, root);
    world.rank(rank).Begin(operation);
    while (world.rank(rank).Advance().value() != Progress::kDone) {
      std::this_thread::yield();
    }

    size_t wrong = 0;
    for (size_t i = 0; i < count; ++i) {
      uint32_t expected = 0;
      for (int peer = 0; peer < ranks; ++peer) {
        expected += reduces || peer == root ? ValueAt(peer, round, i) : 0;
      }
      wrong += data[i] != expected ? 1 : 0;
    }
    EXPECT_EQ(wrong, 0) << "round " << round << ", " << count << " elements";
    EXPECT_TRUE(data[-1] == kGuard && data[count] == kGuard)
        << "round " << round;
  }
}

TEST(ProtocolTest, RandomOperationsOnMixedMemoryGiveTheSerialResult) {
  for (const int ranks : {2, 3, 5}) {
    World world(ranks);
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back(RunRandomOperations, std::ref(world), rank, ranks);
    }
  }
}

template <typename F>
void Finish(F advance) {
  while (advance().value() != Progress::kDone) std::this_thread::yield();
}

// Mixes all-to-alls with the other algorithm's steps, and messages round a
// ring.
void RunExchangesAndTransfers(World& world, std::byte* ring_memory, int rank,
                              int ranks) {
  StagedCollective exchange(world.channel(rank));
  Rings rings(ring_memory, world.channel(rank));
  MessageMatcher matcher(rings, rank, ranks);
  std::mt19937 shared(ranks);
  for (int round = 0; round < 60; ++round) {
    const size_t part = shared() % (size_t{1} << (shared() % 18));
    std::vector<uint32_t> input(part * ranks);
    std::vector<uint32_t> output(part * ranks);
    for (size_t i = 0; i < input.size(); ++i) {
      input[i] = ValueAt(rank, round, i);
    }
    const Operation sum = OperationOn(OpKind::kAllReduce, output.data(), part);
    world.rank(rank).Begin(sum);
    Finish([&] { return world.rank(rank).Advance(); });

    Operation all = OperationOn(OpKind::kAllToAll, input.data(), input.size());
    all.rank = rank;
    all.ranks = ranks;
    all.output =
        OperationOn(OpKind::kAllToAll, output.data(), output.size()).output;
    exchange.Begin(all);
    Finish([&] { return exchange.Advance(); });

    const int previous = (rank + ranks - 1) % ranks;
    Operation batch = {
        .transfers = {{true, (rank + 1) % ranks, 0, DType::kUInt32, all.output},
                      {false, previous, 0, DType::kUInt32, all.input}}};
    matcher.Begin(batch);
    Finish([&] { return matcher.Advance(batch); });

    size_t wrong = 0;
    for (size_t i = 0; i < input.size(); ++i) {
      wrong += input[i] != ValueAt(static_cast<int>(i / part), round,
                                   previous * part + i % part)
                   ? 1
                   : 0;
    }
    EXPECT_EQ(wrong, 0) << "round " << round << ", " << part << " elements";
  }
}

TEST(ProtocolTest, ExchangesAndTransfersGiveTheSerialResult) {
  for (const int ranks : {2, 3}) {
    World world(ranks);
    const Mapping rings = NewMemory(Rings::MemoryBytes(ranks));
    std::vector<std::jthread> threads(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads[rank] = std::jthread(RunExchangesAndTransfers, std::ref(world),
                                   rings.data(), rank, ranks);
    }
  }
}

TEST(ProtocolTest, PeersWriteOnlyWholePagesOfAPooledTensor) {
  World world(2);
  const size_t page = PageSize() / sizeof(uint32_t);
  std::vector<Operation> operations;
  for (int rank = 0; rank < 2; ++rank) {
    std::fill_n(world.pool(rank), 8 * page, 1);
    operations.push_back(
        OperationOn(OpKind::kAllReduce, world.pool(rank) + 10, 6 * page));
  }
  for (int rank = 0; rank < 2; ++rank) {
    world.rank(rank).Begin(operations[rank]);
    ASSERT_OK(world.rank(rank).Advance());
  }
  ASSERT_OK(
      world.rank(0).Advance());  // It reduces the first half, in both tensors.
  EXPECT_EQ(world.rank(1).pages_open_to_peers().begin, PageSize());
  EXPECT_EQ(world.rank(1).pages_open_to_peers().end, 6 * PageSize());
  EXPECT_EQ(world.pool(1)[page - 1], 1);
  EXPECT_EQ(world.pool(1)[page], 2);
}

TEST(ProtocolTest, ReaderOfAFailedRootNeverSucceeds) {
  World world(2);
  const std::vector<Operation> operations = {
      OperationOn(OpKind::kBroadcast, world.pool(0), 10'000),
      OperationOn(OpKind::kBroadcast, world.pool(1), 10'000)};
  for (int rank = 0; rank < 2; ++rank) {
    world.rank(rank).Begin(operations[rank]);
    ASSERT_OK(world.rank(rank).Advance());
  }
  ASSERT_OK(world.rank(0).Advance());  // The root has now made its last post.
  world.channel(0).ReportFailure(absl::DeadlineExceededError("too slow"));
  for (int i = 0; i < 5; ++i) {
    EXPECT_NE(world.rank(1).Advance().value(), Progress::kDone);
  }
  EXPECT_EQ(world.channel(1).failure(),
            absl::DeadlineExceededError("too slow"));
}

}  // namespace
}  // namespace tandem::c10d::shm
