// Tests the shm protocol with threads as ranks over one mapping.
// ThreadSanitizer cannot see across processes, so this is where it checks the
// protocol's memory ordering.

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

// Returns a shared mapping of `bytes` zeros.
Mapping NewMemory(size_t bytes) {
  return Mapping::OfFile(CreateMemoryFile("test", bytes)->get()).value();
}

// The shared memory of a group, with each rank's Channel, Collectives and pool.
class TestGroup {
 public:
  explicit TestGroup(int ranks)
      : memory_(NewMemory(Channel::MemoryBytes(ranks))) {
    std::vector<absl::Span<std::byte>> pools;
    pools.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      pools.emplace_back(pools_.emplace_back(NewMemory(kPoolBytes)).data(),
                         kPoolBytes);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      channels_.push_back(
          std::make_unique<Channel>(memory_.data(), rank, ranks));
      collectives_.push_back(
          std::make_unique<Collectives>(*channels_.back(), pools));
    }
  }

  Channel& channel(int rank) { return *channels_[rank]; }
  Collectives& collectives(int rank) { return *collectives_[rank]; }
  uint32_t* pool(int rank) {
    return reinterpret_cast<uint32_t*>(pools_[rank].data());
  }

 private:
  Mapping memory_;
  std::vector<Mapping> pools_;
  std::vector<std::unique_ptr<Channel>> channels_;
  std::vector<std::unique_ptr<Collectives>> collectives_;
};

// Returns a collective whose input and output are both the `count` elements at
// `data`. It leaves `rank` and `ranks` unset, since Collectives uses only the
// signature and the tensor.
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

// Returns the input of `rank` at `index`. Values vary with all three arguments,
// so that misplaced or stale data gives a wrong result.
uint32_t ValueAt(int rank, int iteration, size_t index) {
  return (rank + 1) * 1'000'003 + iteration * 101 + index * (rank + 7);
}

// Runs one rank's side of random allreduces and broadcasts, and checks each
// result and the guard elements on both sides of it. All ranks draw the same
// operations, but each draws its own tensor's memory and alignment.
void RunRandomOperations(TestGroup& group, int rank, int ranks) {
  constexpr uint32_t kGuard = 0xDEADBEEF;
  std::mt19937 common_random(ranks);
  std::mt19937 own_random(100 + rank);
  std::vector<uint32_t> unpooled(kPoolBytes / sizeof(uint32_t));
  for (int iteration = 0; iteration < 150; ++iteration) {
    // The first allreduce and broadcast are pooled and exceed one 4 MiB chunk.
    const bool spans_in_place_chunks = iteration < 2;
    const bool reduces =
        spans_in_place_chunks ? iteration == 0 : common_random() % 3 != 0;
    const size_t count =
        spans_in_place_chunks
            ? 1'100'000
            : common_random() % (size_t{1} << (common_random() % 18));
    const int root = reduces ? 0 : static_cast<int>(common_random() % ranks);
    const bool all_pooled = common_random() % 3 == 0 || spans_in_place_chunks;
    uint32_t* data = (all_pooled || own_random() % 2 == 0 ? group.pool(rank)
                                                          : unpooled.data()) +
                     (own_random() % 2 == 0 ? 1024 : 1 + own_random() % 3000);
    for (size_t i = 0; i < count; ++i) data[i] = ValueAt(rank, iteration, i);
    data[-1] = data[count] = kGuard;

    const Operation operation = OperationOn(
        reduces ? OpKind::kAllReduce : OpKind::kBroadcast, data, count, root);
    group.collectives(rank).Begin(operation);
    while (group.collectives(rank).Advance().value() != Progress::kDone) {
      std::this_thread::yield();
    }

    size_t wrong = 0;
    for (size_t i = 0; i < count; ++i) {
      uint32_t expected = 0;
      for (int peer = 0; peer < ranks; ++peer) {
        expected += reduces || peer == root ? ValueAt(peer, iteration, i) : 0;
      }
      wrong += data[i] != expected ? 1 : 0;
    }
    EXPECT_EQ(wrong, 0) << "iteration " << iteration << ", " << count
                        << " elements";
    EXPECT_TRUE(data[-1] == kGuard && data[count] == kGuard)
        << "iteration " << iteration;
  }
}

TEST(ProtocolTest, RandomOperationsOnMixedMemoryGiveTheSerialResult) {
  for (const int ranks : {2, 3, 5}) {
    TestGroup group(ranks);
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back(RunRandomOperations, std::ref(group), rank, ranks);
    }
  }
}

// Calls `advance` until it returns kDone.
template <typename F>
void AdvanceUntilDone(F advance) {
  while (advance().value() != Progress::kDone) std::this_thread::yield();
}

// Runs one rank's side of a loop that mixes all three algorithms: an allreduce,
// an all-to-all on the same channel, and then a send of the all-to-all's output
// to the next rank. Checks what arrives from the previous rank.
void RunAllToAllsAndTransfers(TestGroup& group, std::byte* ring_memory,
                              int rank, int ranks) {
  StagedCollective staged(group.channel(rank));
  Rings rings(ring_memory, group.channel(rank));
  MessageMatcher matcher(rings, rank, ranks);
  std::mt19937 common_random(ranks);
  for (int iteration = 0; iteration < 60; ++iteration) {
    const size_t count_per_rank =
        common_random() % (size_t{1} << (common_random() % 18));
    std::vector<uint32_t> input(count_per_rank * ranks);
    std::vector<uint32_t> output(count_per_rank * ranks);
    for (size_t i = 0; i < input.size(); ++i) {
      input[i] = ValueAt(rank, iteration, i);
    }
    const Operation sum =
        OperationOn(OpKind::kAllReduce, output.data(), count_per_rank);
    group.collectives(rank).Begin(sum);
    AdvanceUntilDone([&] { return group.collectives(rank).Advance(); });

    Operation all_to_all =
        OperationOn(OpKind::kAllToAll, input.data(), input.size());
    all_to_all.rank = rank;
    all_to_all.ranks = ranks;
    all_to_all.output =
        OperationOn(OpKind::kAllToAll, output.data(), output.size()).output;
    staged.Begin(all_to_all);
    AdvanceUntilDone([&] { return staged.Advance(); });

    const int previous = (rank + ranks - 1) % ranks;
    Operation batch = {
        .transfers = {
            {true, (rank + 1) % ranks, 0, DType::kUInt32, all_to_all.output},
            {false, previous, 0, DType::kUInt32, all_to_all.input}}};
    matcher.Begin(batch);
    AdvanceUntilDone([&] { return matcher.Advance(batch); });

    size_t wrong = 0;
    for (size_t i = 0; i < input.size(); ++i) {
      wrong +=
          input[i] != ValueAt(static_cast<int>(i / count_per_rank), iteration,
                              previous * count_per_rank + i % count_per_rank)
              ? 1
              : 0;
    }
    EXPECT_EQ(wrong, 0) << "iteration " << iteration << ", " << count_per_rank
                        << " elements";
  }
}

TEST(ProtocolTest, ExchangesAndTransfersGiveTheSerialResult) {
  for (const int ranks : {2, 3}) {
    TestGroup group(ranks);
    const Mapping rings = NewMemory(Rings::MemoryBytes(ranks));
    std::vector<std::jthread> threads(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads[rank] = std::jthread(RunAllToAllsAndTransfers, std::ref(group),
                                   rings.data(), rank, ranks);
    }
  }
}

TEST(ProtocolTest, PeersWriteOnlyWholePagesOfAPooledTensor) {
  TestGroup group(2);
  const size_t page = PageSize() / sizeof(uint32_t);
  std::vector<Operation> operations;
  for (int rank = 0; rank < 2; ++rank) {
    std::fill_n(group.pool(rank), 8 * page, 1);
    operations.push_back(
        OperationOn(OpKind::kAllReduce, group.pool(rank) + 10, 6 * page));
  }
  for (int rank = 0; rank < 2; ++rank) {
    group.collectives(rank).Begin(operations[rank]);
    ASSERT_OK(group.collectives(rank).Advance());
  }
  // Rank 0 reduces the first half of both tensors. Rank 1's leading edge is
  // staged, so in its pool only the whole pages change.
  ASSERT_OK(group.collectives(0).Advance());
  EXPECT_EQ(group.collectives(1).pages_open_to_peers().begin, PageSize());
  EXPECT_EQ(group.collectives(1).pages_open_to_peers().end, 6 * PageSize());
  EXPECT_EQ(group.pool(1)[page - 1], 1);
  EXPECT_EQ(group.pool(1)[page], 2);
}

TEST(ProtocolTest, ReaderOfAFailedRootNeverSucceeds) {
  TestGroup group(2);
  const std::vector<Operation> operations = {
      OperationOn(OpKind::kBroadcast, group.pool(0), 10'000),
      OperationOn(OpKind::kBroadcast, group.pool(1), 10'000)};
  for (int rank = 0; rank < 2; ++rank) {
    group.collectives(rank).Begin(operations[rank]);
    ASSERT_OK(group.collectives(rank).Advance());
  }
  // The root makes its last post and then fails, before rank 1 has read its
  // tensor in place. Rank 1 has every post that it needs, but must not succeed.
  ASSERT_OK(group.collectives(0).Advance());
  group.channel(0).ReportFailure(absl::DeadlineExceededError("too slow"));
  for (int i = 0; i < 5; ++i) {
    EXPECT_NE(group.collectives(1).Advance().value(), Progress::kDone);
  }
  EXPECT_EQ(group.channel(1).failure(),
            absl::DeadlineExceededError("too slow"));
}

}  // namespace
}  // namespace tandem::c10d::shm
