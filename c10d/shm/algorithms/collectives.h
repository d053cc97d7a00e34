#ifndef TANDEM_C10D_SHM_ALGORITHMS_COLLECTIVES_H_
#define TANDEM_C10D_SHM_ALGORITHMS_COLLECTIVES_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/shm/channel/channel.h"

namespace tandem::c10d::shm {

// Offsets from `begin` up to `end`.
struct Extent {
  size_t size() const { return end - begin; }

  size_t begin = 0;
  size_t end = 0;
};

// Runs an allreduce, a broadcast or a barrier as steps on a Channel, faster
// than an StagedCollective could. docs/architecture.md explains the algorithms.
//
// The first step of each carries the signatures. A small payload goes along
// whole. A large one is cut into chunks, which each rank exposes to its peers:
// in place if the tensor lies in its pool, and otherwise staged through its
// slots.
//
// Thread-compatible. It makes no heap allocation after its construction.
class Collectives {
 public:
  // `pools` has every rank's pool as this process maps it.
  Collectives(Channel& channel, std::vector<absl::Span<std::byte>> pools);

  void Begin(const Operation& operation);
  absl::StatusOr<Progress> Advance();

  // The whole pages of this rank's pool that peers may still write.
  Extent pages_open_to_peers() const { return pages_open_to_peers_; }

 private:
  // The pool offset of a tensor that lies in no pool.
  static constexpr uint64_t kStaged = std::numeric_limits<uint64_t>::max();

  // Where a rank exposes some byte of its tensor, and how many follow it there.
  struct Run {
    std::byte* data;
    size_t bytes;
  };

  void PostFirstStep();
  absl::Status ReadFirstStep();
  bool IsSmall() const;
  bool IsStaged(int rank) const { return pool_offsets_[rank] == kStaged; }
  bool IsSource(int rank) const;
  void Post() { channel_.Post(operation_->signature); }

  // These return whether the operation is done.
  bool FinishSmall();
  bool StepAllReduce(uint64_t step);
  bool StepBroadcast(uint64_t step);

  void ReadFromRoot(std::byte* staged, Bytes target) const;
  std::byte* SmallPayload(int rank) const;
  Extent Chunk(uint64_t chunk) const;
  Extent OwnShare(uint64_t chunk) const;
  Extent WholePages(int rank) const;
  Run Exposed(int rank, uint64_t chunk, size_t offset) const;

  enum class Direction { kToSlot, kFromSlot };
  void CopyChunk(uint64_t chunk, Direction direction) const;
  void CopyEdges(Direction direction) const;
  void Copy(Extent extent, std::byte* slot, Direction direction) const;
  void ReduceOwnShare(uint64_t chunk);

  Channel& channel_;
  const int rank_;
  const size_t page_size_;
  const std::vector<absl::Span<std::byte>> pools_;
  std::vector<void*> operands_;  // Scratch, one for each rank.

  const Operation* operation_ = nullptr;
  Bytes tensor_;
  uint64_t first_step_ = 0;
  size_t chunk_bytes_ = 0;
  std::vector<uint64_t> pool_offsets_;  // By rank.
  Extent pages_open_to_peers_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_ALGORITHMS_COLLECTIVES_H_
