// The ranks of an shm group in one process and over one mapping, with no
// sockets and no front end. A test advances each rank itself.

#ifndef TANDEM_C10D_SHM_TESTING_TEST_GROUP_H_
#define TANDEM_C10D_SHM_TESTING_TEST_GROUP_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "tandem/c10d/shm/algorithms/chunked_allreduce.h"
#include "tandem/c10d/shm/algorithms/direct_collective.h"
#include "tandem/c10d/shm/channel/channel.h"
#include "tandem/c10d/shm/channel/pools.h"
#include "tandem/c10d/shm/channel/rings.h"
#include "tandem/core/os/memory.h"

namespace tandem::c10d::shm {

inline Bytes BytesAt(uint32_t* data, size_t count) {
  return {reinterpret_cast<std::byte*>(data), count * sizeof(uint32_t)};
}

// These return whether the input or the output of `kind` has a part for each
// rank.
inline bool HasInputForEachRank(OpKind kind) {
  return kind == OpKind::kScatter || kind == OpKind::kReduceScatter ||
         kind == OpKind::kAllToAll;
}
inline bool HasOutputForEachRank(OpKind kind) {
  return kind == OpKind::kAllGather || kind == OpKind::kGather ||
         kind == OpKind::kAllToAll;
}

// One rank's state machines. Begin and Advance choose among them as the backend
// does.
struct TestRank {
  TestRank(std::byte* memory, const std::vector<Bytes>& all_pools, int rank)
      : pool(reinterpret_cast<uint32_t*>(all_pools[rank].data())),
        channel(memory, rank, static_cast<int>(all_pools.size())),
        pools(rank, all_pools),
        chunked_allreduce(channel, pools),
        direct_collective(channel, pools),
        rings(memory + Channel::MemoryBytes(channel.ranks()), channel, pools),
        matcher(rings, rank, channel.ranks()) {}

  // Returns this rank's side of a collective in which `count` elements go from
  // one rank to another. The kinds with one tensor use only `input`.
  Operation Collective(OpKind kind, size_t count, int root, uint32_t* input,
                       uint32_t* output) const {
    const size_t ranks = channel.ranks();
    const bool is_root = channel.rank() == root;
    Operation operation = {
        .signature = {.count = count,
                      .root = root,
                      .kind = kind,
                      .dtype_code = static_cast<uint8_t>(DType::kUInt32)},
        .rank = channel.rank(),
        .ranks = channel.ranks()};
    if (kind == OpKind::kBarrier) return operation;
    if (is_root || (kind != OpKind::kBroadcast && kind != OpKind::kScatter)) {
      operation.input =
          BytesAt(input, count * (HasInputForEachRank(kind) ? ranks : 1));
    }
    if (is_root ? kind != OpKind::kBroadcast
                : kind != OpKind::kReduce && kind != OpKind::kGather) {
      operation.output =
          BytesAt(kind <= OpKind::kReduce ? input : output,
                  count * (HasOutputForEachRank(kind) ? ranks : 1));
    }
    return operation;
  }

  static Operation Batch(std::vector<Transfer> transfers) {
    return {.signature = {.kind = OpKind::kBatch},
            .transfers = std::move(transfers)};
  }

  void Begin(Operation& operation) {
    if (!IsCollective(operation.kind())) return matcher.Begin(operation);
    ChunkedAllReduce::Suits(operation) ? chunked_allreduce.Begin(operation)
                                       : direct_collective.Begin(operation);
  }

  absl::StatusOr<Progress> Advance(Operation& operation) {
    if (!IsCollective(operation.kind())) return matcher.Advance(operation);
    return ChunkedAllReduce::Suits(operation) ? chunked_allreduce.Advance()
                                              : direct_collective.Advance();
  }

  uint32_t* const pool;
  Channel channel;
  Pools pools;
  ChunkedAllReduce chunked_allreduce;
  DirectCollective direct_collective;
  Rings rings;
  MessageMatcher matcher;
};

// The shared memory of a group, and its ranks.
class TestGroup {
 public:
  TestGroup(int ranks, size_t pool_bytes) {
    const size_t common_bytes =
        Channel::MemoryBytes(ranks) + Rings::MemoryBytes(ranks);
    const Fd file =
        CreateMemoryFile("test", common_bytes + ranks * pool_bytes).value();
    memory_ = Mapping::OfFile(file.get()).value();
    std::vector<Bytes> pools(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      pools[rank] =
          memory().subspan(common_bytes + rank * pool_bytes, pool_bytes);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      ranks_.push_back(std::make_unique<TestRank>(memory_.data(), pools, rank));
    }
  }

  TestRank& operator[](int rank) { return *ranks_[rank]; }

  // Returns all the memory that the ranks share, their pools included.
  Bytes memory() const { return {memory_.data(), memory_.size()}; }

 private:
  Mapping memory_;
  std::vector<std::unique_ptr<TestRank>> ranks_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_TESTING_TEST_GROUP_H_
