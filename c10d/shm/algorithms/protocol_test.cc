// Tests the shm protocol with threads as ranks over one mapping.
// ThreadSanitizer cannot see across processes, so this is where it checks the
// protocol's memory ordering.

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>
#include <vector>

#include "tandem/c10d/shm/testing/test_group.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d::shm {
namespace {

using ::tandem::test::FailsWith;

constexpr size_t kPoolBytes = 12 << 20;

// Returns the input of `rank` at `index`. Values vary with all three arguments,
// so that misplaced or stale data gives a wrong result.
uint32_t ValueAt(int rank, int iteration, size_t index) {
  return (rank + 1) * 1'000'003 + iteration * 101 + index * (rank + 7);
}

void Fill(Bytes bytes, int rank, int iteration) {
  auto* const data = reinterpret_cast<uint32_t*>(bytes.data());
  for (size_t i = 0; i < bytes.size() / sizeof(uint32_t); ++i) {
    data[i] = ValueAt(rank, iteration, i);
  }
}

// Returns how many elements of the output of `operation` differ from the serial
// result, if every rank's input was given to Fill.
size_t CountWrong(const Operation& operation, int iteration) {
  const size_t count = operation.signature.count;
  const OpKind kind = operation.kind();
  const size_t first = HasInputForEachRank(kind) ? operation.rank * count : 0;
  const auto* const output =
      reinterpret_cast<const uint32_t*>(operation.output.data());
  size_t wrong = 0;
  for (size_t i = 0; i < operation.output.size() / sizeof(uint32_t); ++i) {
    const int sender = HasOutputForEachRank(kind) ? static_cast<int>(i / count)
                                                  : operation.signature.root;
    uint32_t expected = 0;
    for (int rank = Reduces(kind) ? 0 : sender;
         rank < (Reduces(kind) ? operation.ranks : sender + 1); ++rank) {
      expected += ValueAt(rank, iteration, first + i % count);
    }
    wrong += output[i] != expected ? 1 : 0;
  }
  return wrong;
}

void RunToEnd(TestRank& rank, Operation& operation) {
  rank.Begin(operation);
  while (rank.Advance(operation).value() != Progress::kDone) {
    std::this_thread::yield();
  }
}

// Runs one rank's side of random collectives, each followed by a send to the
// next rank, and checks each result and the elements on both sides of it. All
// ranks draw the same operations, of up to 2 ^ `max_bits` elements for each
// part, but each draws its own memory and alignment.
void RunRandomOperations(TestRank& rank, int iterations, int max_bits) {
  constexpr uint32_t kGuard = 0xDEADBEEF;
  const int own = rank.channel.rank();
  const int ranks = rank.channel.ranks();
  std::mt19937 common_random(ranks);
  std::mt19937 own_random(100 + own);
  std::vector<uint32_t> unpooled(kPoolBytes / sizeof(uint32_t));
  for (int iteration = 0; iteration < iterations; ++iteration) {
    // The first is pooled, and exceeds the 4 MiB of one in-place chunk.
    const bool spans_chunks = iteration == 0 && ranks == 2;
    const auto kind = spans_chunks ? OpKind::kAllReduce
                                   : static_cast<OpKind>(common_random() % 9);
    const size_t count =
        spans_chunks
            ? 1'100'000
            : common_random() % (size_t{2} << (common_random() % max_bits));
    const int root = static_cast<int>(common_random() % ranks);
    const bool all_pooled = common_random() % 3 == 0 || spans_chunks;
    uint32_t* const input =
        (all_pooled || own_random() % 2 == 0 ? rank.pool : unpooled.data()) +
        (own_random() % 2 == 0 ? 1024 : 1 + own_random() % 3000);
    uint32_t* const output = input + unpooled.size() / 2;

    Operation operation = rank.Collective(kind, count, root, input, output);
    Fill(operation.input, own, iteration);
    auto* const before = reinterpret_cast<uint32_t*>(operation.output.begin());
    auto* const after = reinterpret_cast<uint32_t*>(operation.output.end());
    if (before != nullptr) before[-1] = *after = kGuard;
    RunToEnd(rank, operation);
    EXPECT_EQ(CountWrong(operation, iteration), 0)
        << "iteration " << iteration << ": " << operation.Describe();
    EXPECT_TRUE(before == nullptr || (before[-1] == kGuard && *after == kGuard))
        << "iteration " << iteration;

    const int previous = (own + ranks - 1) % ranks;
    Operation batch = TestRank::Batch(
        {{true, (own + 1) % ranks, 0, DType::kUInt32, BytesAt(input, count)},
         {false, previous, 0, DType::kUInt32, BytesAt(output, count)}});
    Fill(batch.transfers[0].bytes, own, iteration);
    RunToEnd(rank, batch);
    // What arrives is what a broadcast from the previous rank would give.
    EXPECT_EQ(CountWrong(rank.Collective(OpKind::kBroadcast, count, previous,
                                         output, output),
                         iteration),
              0)
        << "iteration " << iteration << ": a message of " << count;
  }
}

void RunRandomOperationsOnThreads(int ranks, int iterations, int max_bits) {
  TestGroup group(ranks, kPoolBytes);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back(RunRandomOperations, std::ref(group[rank]), iterations,
                         max_bits);
  }
}

TEST(ProtocolTest, RandomOperationsOnMixedMemoryGiveTheSerialResult) {
  for (const int ranks : {2, 3, 5}) {
    RunRandomOperationsOnThreads(ranks, /*iterations=*/150, /*max_bits=*/18);
  }
}

TEST(ProtocolTest, SoTheyDoWithAnInnerLevelInTheBarrier) {
  RunRandomOperationsOnThreads(StepBarrier::kFanIn + 3, /*iterations=*/100,
                               /*max_bits=*/14);
}

// 70 ranks have two inner levels, each with a last node that is not full.
TEST(ProtocolTest, EveryRankOfALargeGroupSeesWhicheverRankDisagrees) {
  constexpr int kRanks = 70;
  for (const int odd_rank : {0, 13, 63, 69}) {
    TestGroup group(kRanks, PageSize());
    std::vector<Operation> operations(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      operations[rank] = group[rank].Collective(OpKind::kBroadcast, 1,
                                                rank == odd_rank ? 1 : 0,
                                                group[rank].pool, nullptr);
      group[rank].Begin(operations[rank]);
      ASSERT_OK(group[rank].Advance(operations[rank]));
      EXPECT_EQ(group[0].channel.AllPosted(), rank == kRanks - 1);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      EXPECT_THAT(group[rank].Advance(operations[rank]).status(),
                  FailsWith(absl::StatusCode::kFailedPrecondition,
                            absl::StrFormat("1 on rank %d", odd_rank)));
    }
  }
}

// 4 MiB is 256 shares of 16 KiB, so chunks of just that size would leave the
// last rank out of the first chunk and not out of the second.
TEST(ProtocolTest, EveryRankWithAShareMapsItsPeersTensors) {
  constexpr int kRanks = 257;
  const size_t count = ((4 << 20) + kRanks * kCacheLine) / sizeof(uint32_t);
  TestGroup group(kRanks, kPoolBytes);
  std::vector<Operation> operations(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    operations[rank] = group[rank].Collective(OpKind::kAllReduce, count, 0,
                                              group[rank].pool, nullptr);
    group[rank].Begin(operations[rank]);
    ASSERT_OK(group[rank].Advance(operations[rank]));
  }
  // Only a rank that reads this offset can find that it is damaged.
  group[0].channel.message(0, 0).payload[7] = std::byte{1};
  EXPECT_THAT(group[kRanks - 1].Advance(operations.back()).status(),
              FailsWith(absl::StatusCode::kDataLoss, "outside its pool"));
}

TEST(ProtocolTest, EachKindOfCopyMovesExactlyItsBytes) {
  std::vector<uint32_t> source(20'000);
  for (const size_t offset : {0, 1, 15}) {
    for (const size_t count : {0, 3, 16, 4'099, 19'000}) {
      for (int kind = 0; kind < 3; ++kind) {
        std::ranges::fill(source, 0);
        Fill(BytesAt(source.data() + offset, count), 0, 0);
        const std::vector<uint32_t> expected = source;
        std::vector<uint32_t> target(source.size());
        std::byte* const from = BytesAt(source.data() + offset, count).data();
        const Bytes to = BytesAt(target.data() + offset, count);
        kind == 0   ? CopyAndDirtySource(from, to)
        : kind == 1 ? CopyForManyReaders(from, to)
                    : CopyToTensor(from, to);
        EXPECT_TRUE(target == expected) << kind << ": " << count;
      }
    }
  }
}

TEST(ProtocolTest, PeersWriteOnlyWholePagesOfAPooledTensor) {
  TestGroup group(2, kPoolBytes);
  const size_t page = PageSize() / sizeof(uint32_t);
  std::vector<Operation> operations(2);
  for (int rank = 0; rank < 2; ++rank) {
    std::fill_n(group[rank].pool, 8 * page, 1);
    operations[rank] = group[rank].Collective(OpKind::kAllReduce, 6 * page, 0,
                                              group[rank].pool + 10, nullptr);
    group[rank].Begin(operations[rank]);
    ASSERT_OK(group[rank].Advance(operations[rank]));
  }
  // Rank 0 reduces the first half of both tensors. Rank 1's leading edge is
  // staged, so in its pool only the whole pages change.
  ASSERT_OK(group[0].Advance(operations[0]));
  const Extent open = group[1].chunked_allreduce.pages_open_to_peers();
  EXPECT_EQ(open.begin, PageSize());
  EXPECT_EQ(open.end, 6 * PageSize());
  EXPECT_EQ(group[1].pool[page - 1], 1);
  EXPECT_EQ(group[1].pool[page], 2);
}

// Runs a case for each operation in which rank 1 reads the pooled input of rank
// 0 in place.
class InPlaceTest : public ::testing::TestWithParam<OpKind> {
 protected:
  static constexpr size_t kCount = 100'000;

  // Begins the operation on both ranks, and lets rank 0 get as far as it can.
  void SetUp() override {
    const OpKind kind = GetParam();
    const bool root_receives =
        kind == OpKind::kReduce || kind == OpKind::kGather;
    for (int rank = 0; rank < 2; ++rank) {
      uint32_t* const pool = group_[rank].pool;
      operations_[rank] =
          kind == OpKind::kSend
              ? TestRank::Batch({{rank == 0, 1 - rank, 0, DType::kUInt32,
                                  BytesAt(pool, kCount)}})
              : group_[rank].Collective(kind, kCount, root_receives ? 1 : 0,
                                        pool, pool + 2 * kCount);
      group_[rank].Begin(operations_[rank]);
      if (kind == OpKind::kSend) continue;
      ASSERT_OK(Advance(rank));
    }
    ASSERT_FALSE(Finishes(0));
  }

  absl::StatusOr<Progress> Advance(int rank) {
    return group_[rank].Advance(operations_[rank]);
  }

  // Returns whether `rank` finishes with no more help from its peer.
  bool Finishes(int rank) {
    for (int i = 0; i < 100; ++i) {
      if (Advance(rank).value() == Progress::kDone) return true;
    }
    return false;
  }

  TestGroup group_{2, kPoolBytes};
  std::vector<Operation> operations_ = std::vector<Operation>(2);
};

TEST_P(InPlaceTest, TheReaderGetsTheTensorItselfAndNotACopy) {
  std::fill_n(group_[0].pool, 2 * kCount, 7);
  EXPECT_TRUE(Finishes(1));
  EXPECT_TRUE(Finishes(0));
  const Operation& received = operations_[1];
  const Bytes from_rank_0 = GetParam() == OpKind::kSend
                                ? received.transfers[0].bytes
                                : received.From(0);
  EXPECT_EQ(std::count(from_rank_0.begin(), from_rank_0.end(), std::byte{7}),
            kCount);
}

TEST_P(InPlaceTest, TheReaderOfAFailedRankNeverSucceeds) {
  // Rank 1 has every post that it needs, but the tensor may hold other data.
  group_[0].channel.ReportFailure(absl::DeadlineExceededError("too slow"));
  EXPECT_FALSE(Finishes(1));
  EXPECT_EQ(group_[1].channel.failure(),
            absl::DeadlineExceededError("too slow"));
}

INSTANTIATE_TEST_SUITE_P(
    Kinds, InPlaceTest,
    ::testing::Values(OpKind::kBroadcast, OpKind::kReduce, OpKind::kAllGather,
                      OpKind::kGather, OpKind::kScatter, OpKind::kReduceScatter,
                      OpKind::kAllToAll, OpKind::kSend),
    [](const auto& param) { return std::string(NameOf(param.param)); });

TEST(ProtocolTest, ASendThatFitsTheRingFinishesWithoutItsReceiver) {
  // Try the largest such payload at several positions in the ring. It is in the
  // pool, from which a larger one would be read in place.
  TestGroup group(2, kPoolBytes);
  const size_t largest = Rings::kMaxBufferedBytes / sizeof(uint32_t);
  for (const size_t count :
       {largest, size_t{1}, largest, size_t{999}, largest}) {
    for (int rank = 0; rank < 2; ++rank) {
      Operation transfer =
          TestRank::Batch({{rank == 0, 1 - rank, 0, DType::kUInt32,
                            BytesAt(group[rank].pool, count)}});
      group[rank].Begin(transfer);
      Progress progress = Progress::kMoved;
      while (progress == Progress::kMoved) {
        progress = group[rank].Advance(transfer).value();
      }
      ASSERT_EQ(progress, Progress::kDone);
    }
  }
}

// Returns the NUMA policy of the page at `address`, or -1 if the kernel does
// not tell.
int NumaPolicyAt(const void* address) {
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, address, MPOL_F_ADDR);
  return policy;
}

TEST(ProtocolTest, ARanksNumaNodeAppliesInItsPeersMappingsToo) {
  const Fd file = CreateMemoryFile("test", 2 * PageSize()).value();
  const Mapping own = Mapping::OfFile(file.get()).value();
  const Mapping peers = Mapping::OfFile(file.get()).value();
  if (NumaPolicyAt(own.data()) != MPOL_DEFAULT) {
    GTEST_SKIP() << "NUMA policies are not allowed here, or one is set";
  }
  PreferLocalNumaNode({own.data(), PageSize()});
  EXPECT_EQ(NumaPolicyAt(peers.data()), MPOL_PREFERRED);
  EXPECT_EQ(NumaPolicyAt(peers.data() + PageSize()), MPOL_DEFAULT);
}

}  // namespace
}  // namespace tandem::c10d::shm
