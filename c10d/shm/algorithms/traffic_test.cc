// Counts the cache lines and bytes that each rank reads from the others, in
// groups of 2 to 64 ranks. With a core for each rank, these decide an
// operation's time, and they can be counted on a machine of any size.
//
// One thread advances all ranks in turn, and every access that the protocol's
// code makes goes through a model of the ranks' caches.

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>
#include <vector>

#include "tandem/c10d/shm/testing/access_hooks.h"
#include "tandem/c10d/shm/testing/test_group.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d::shm {
namespace {

constexpr size_t kPoolBytes = 4 << 20;

// What one rank has read from others.
struct Traffic {
  // The lines that it had to fetch, for reading or writing, because another
  // rank wrote them last.
  size_t lines = 0;
  // The distinct bytes that it read from those.
  size_t bytes = 0;
};

// A model of one cache of unlimited size for each rank, over the shared memory.
class Caches final : public AccessObserver {
 public:
  Caches(Bytes memory, int ranks)
      : traffic(ranks),
        begin_(reinterpret_cast<uintptr_t>(memory.begin())),
        end_(reinterpret_cast<uintptr_t>(memory.end())) {}

  void OnAccess(uintptr_t address, size_t bytes, bool writes) override {
    if (address < begin_ || address >= end_) return;
    for (const uintptr_t end = address + bytes; address < end;) {
      const size_t offset = address % kCacheLine;
      const size_t length = std::min(end - address, kCacheLine - offset);
      Access(lines_[address / kCacheLine],
             UINT64_MAX >> (kCacheLine - length) << offset, writes);
      address += length;
    }
  }

  int current_rank = 0;
  std::vector<Traffic> traffic;  // By rank.

 private:
  struct Line {
    int writer = -1;
    // The other ranks that have a copy, and a mask of the bytes that each read.
    std::map<int, uint64_t> readers;
  };

  void Access(Line& line, uint64_t mask, bool writes) {
    if (line.writer != -1 && line.writer != current_rank) {
      const auto [entry, is_fetched] = line.readers.try_emplace(current_rank);
      traffic[current_rank].lines += is_fetched ? 1 : 0;
      if (!writes) {
        traffic[current_rank].bytes += std::popcount(mask & ~entry->second);
      }
      entry->second |= mask;
    }
    if (writes) line = {current_rank};
  }

  const uintptr_t begin_;
  const uintptr_t end_;
  std::unordered_map<uintptr_t, Line> lines_;
};

// One operation's traffic.
struct Totals {
  Traffic mean;  // Over the ranks, rounded up.
  Traffic most;  // Of the rank that read the most.
};

// Runs one operation on all ranks, with `part_bytes` going from one rank to
// another, and returns its traffic. kSend is a send from each rank to the next.
Totals Count(OpKind kind, int ranks, size_t part_bytes, bool is_pooled) {
  TestGroup group(ranks, kPoolBytes);
  Caches caches(group.memory(), ranks);
  const size_t count = part_bytes / sizeof(uint32_t);
  std::vector<std::vector<uint32_t>> heaps(ranks);
  std::vector<Operation> operations(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    heaps[rank].resize(2 * ranks * count);
    uint32_t* const input = is_pooled ? group[rank].pool : heaps[rank].data();
    uint32_t* const output = heaps[rank].data() + ranks * count;
    operations[rank] =
        kind == OpKind::kSend
            ? TestRank::Batch({{true, (rank + 1) % ranks, 0, DType::kUInt32,
                                BytesAt(input, count)},
                               {false, (rank + ranks - 1) % ranks, 0,
                                DType::kUInt32, BytesAt(output, count)}})
            : group[rank].Collective(kind, count, 0, input, output);
    // The rank has written its input.
    caches.current_rank = rank;
    caches.OnAccess(reinterpret_cast<uintptr_t>(input),
                    std::max(operations[rank].input.size(), part_bytes), true);
    group[rank].Begin(operations[rank]);
  }

  std::vector<bool> is_done(ranks);
  while (std::ranges::count(is_done, true) < ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (is_done[rank]) continue;
      caches.current_rank = rank;
      AccessObserver::Set(&caches);
      const absl::StatusOr<Progress> progress =
          group[rank].Advance(operations[rank]);
      AccessObserver::Set(nullptr);
      is_done[rank] = progress.value() == Progress::kDone;
    }
  }

  Traffic sum;
  Traffic most;
  for (const Traffic& each : caches.traffic) {
    sum = {sum.lines + each.lines, sum.bytes + each.bytes};
    most = {std::max(most.lines, each.lines), std::max(most.bytes, each.bytes)};
  }
  const Traffic mean = {(sum.lines + ranks - 1) / ranks,
                        (sum.bytes + ranks - 1) / ranks};
  absl::PrintF(
      "%-13s %6d B %s %2d ranks: mean %5d lines, %7d B; most %5d lines, %7d "
      "B\n",
      NameOf(kind), part_bytes, is_pooled ? "pooled" : "staged", ranks,
      mean.lines, mean.bytes, most.lines, most.bytes);
  return {mean, most};
}

// The most lines that a rank reads in one step, on average: the top level of
// the barrier, and its share of the work of the level below.
constexpr size_t kLinesPerStep = StepBarrier::kFanIn + 2;

class TrafficTest : public ::testing::TestWithParam<int> {
 protected:
  const int ranks_ = GetParam();
};

TEST_P(TrafficTest, ABarrierReadsABoundedNumberOfLines) {
  const Totals totals = Count(OpKind::kBarrier, ranks_, 0, false);
  EXPECT_GE(totals.mean.lines, 1);
  EXPECT_LE(totals.mean.lines, kLinesPerStep);
  EXPECT_LE(totals.most.lines, 2 * StepBarrier::kFanIn);
}

TEST_P(TrafficTest, AnAllReduceReadsABoundedMultipleOfItsSize) {
  for (const size_t bytes : {8, 4 << 10, 64 << 10}) {
    for (const bool is_pooled : {false, true}) {
      const Totals totals = Count(OpKind::kAllReduce, ranks_, bytes, is_pooled);
      const size_t lines = (bytes + kCacheLine - 1) / kCacheLine;
      // In a small group, each rank reads each small tensor whole. Otherwise it
      // reads its share of every tensor, and then the results. If it has a
      // share, it also reads every rank's message.
      const size_t times =
          ranks_ <= StepBarrier::kFanIn && bytes <= 4096 ? ranks_ - 1 : 2;
      const size_t messages = std::min<size_t>(lines, ranks_);
      EXPECT_GE(totals.mean.bytes, bytes / 2);
      EXPECT_LE(totals.mean.lines,
                times * lines + messages + 2 * kLinesPerStep);
      EXPECT_LE(totals.mean.bytes,
                times * bytes + (messages + 2 * kLinesPerStep) * kCacheLine);
    }
  }
}

TEST_P(TrafficTest, TheOtherCollectivesReadLittleMoreThanTheyReceive) {
  for (const OpKind kind :
       {OpKind::kBroadcast, OpKind::kReduce, OpKind::kAllGather,
        OpKind::kGather, OpKind::kScatter, OpKind::kReduceScatter,
        OpKind::kAllToAll}) {
    // A rooted collective has one part for each peer of the root, and the
    // others have one for each pair of ranks.
    const bool is_rooted = kind != OpKind::kAllGather &&
                           kind != OpKind::kReduceScatter &&
                           kind != OpKind::kAllToAll;
    const size_t parts = (ranks_ - 1) * (is_rooted ? 1 : ranks_);
    for (const bool is_pooled : {false, true}) {
      const size_t bytes = is_pooled ? (8 << 10) + kCacheLine : 2 * kCacheLine;
      const Totals totals = Count(kind, ranks_, bytes, is_pooled);
      // A pooled part adds the sender's message and the part's offset.
      const size_t part_lines = bytes / kCacheLine + (is_pooled ? 2 : 0);
      const size_t steps = is_pooled ? 2 : 1;
      EXPECT_GE(totals.mean.bytes * ranks_, parts * bytes) << NameOf(kind);
      EXPECT_LE(totals.mean.lines,
                parts * part_lines / ranks_ + 1 + steps * kLinesPerStep)
          << NameOf(kind);
    }
  }
}

TEST_P(TrafficTest, ATinyMessageMovesOneLine) {
  // The second line says that the ring is in use, and is read only once.
  EXPECT_EQ(Count(OpKind::kSend, ranks_, 32, false).most.lines, 2);
}

INSTANTIATE_TEST_SUITE_P(Ranks, TrafficTest,
                         ::testing::Values(2, 4, 8, 9, 16, 32, 64),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tandem::c10d::shm
