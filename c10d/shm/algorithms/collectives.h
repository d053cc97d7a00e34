#ifndef TANDEM_C10D_SHM_ALGORITHMS_COLLECTIVES_H_
#define TANDEM_C10D_SHM_ALGORITHMS_COLLECTIVES_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/shm/channel/channel.h"

namespace tandem::c10d::shm {

// A half-open range of byte offsets, [begin, end).
struct Extent {
  size_t size() const { return end - begin; }

  size_t begin = 0;
  size_t end = 0;
};

// Runs an allreduce, a broadcast or a barrier as steps on a Channel. These
// collectives have one tensor at most, which allows faster algorithms than
// StagedCollective's. A refused collective runs as a barrier does. Steps are
// counted here from the operation's first. docs/internals/architecture.md gives
// an overview.
//
// Step 0 always carries the signatures, which every rank compares before it
// uses any peer's data.
//
// Small tensors, up to 8 KiB, need only that step. The tensor travels in the
// step's message if it fits (32 bytes), and otherwise in the slot. Every rank
// then reduces all of it, or copies it from the root.
//
// Large tensors are cut into chunks, one for each step. A rank exposes a chunk,
// that is, makes it accessible to its peers, in one of two ways:
//
//   pooled  The tensor lies in the rank's pool, which all peers map. They
//           access it in place, at the offset that the rank posts in step 0.
//   staged  The tensor lies elsewhere. The rank copies chunk k to its slot
//           for step k.
//
// Ranks may differ in this. In an allreduce, each chunk is divided into one
// share for each rank, and a rank does the following for chunk k:
//
//   before it posts step k       exposes chunk k
//   once all have posted k       reduces its share of every rank's chunk k,
//                                writing the result over each input
//   once all have posted k + 1   copies chunk k back from its slot, if staged
//
// These stages overlap for successive chunks, so n chunks take n + 1 steps.
// Elements are always reduced in rank order, so the result's bits do not depend
// on the path. In a broadcast only the root exposes chunks, and the other ranks
// copy chunk k once all have posted step k.
//
// Failure. A peer that was stopped may resume and write to a pooled tensor
// after the operation has failed. The backend prevents harm by unmapping the
// tensor's pages from the pool, which is possible only for pages that hold
// nothing else. So peers write in place only to the whole pages inside a
// tensor. Its edges, the partial pages at each end, are staged.
//
// Thread-compatible. It makes no heap allocation after its construction,
// except to map more of a pool.
class Collectives {
 public:
  // Maps at least the first `bytes` of the pool of `peer`, and returns the
  // mapping, which replaces the previous one.
  using MapPool = std::function<absl::StatusOr<absl::Span<std::byte>>(
      int peer, size_t bytes)>;

  // `pools` has every rank's pool, by rank, as far as this process maps it.
  // `map_pool` is needed unless they are all mapped whole.
  Collectives(Channel& channel, std::vector<absl::Span<std::byte>> pools,
              MapPool map_pool = nullptr);

  // Starts `operation`, which must stay valid until it is done or has failed.
  // The channel's previous collective must be done.
  void Begin(const Operation& operation);

  // Runs the operation's next step, or returns kStalled if a peer has not yet
  // posted the current one. Never blocks. Fails if the ranks disagree.
  absl::StatusOr<Progress> Advance();

  // Returns the whole pages that peers may still write, as offsets in this
  // rank's pool. Empty unless an allreduce of a pooled tensor is unfinished.
  Extent pages_open_to_peers() const { return pages_open_to_peers_; }

 private:
  // Stands in for the pool offset of a tensor that is not in its rank's pool.
  static constexpr uint64_t kStaged = std::numeric_limits<uint64_t>::max();

  // A contiguous part of a rank's tensor, at the address where it is exposed.
  struct ExposedBytes {
    std::byte* data;
    size_t bytes;
  };

  // Posts step 0: the signature with either the small tensor or the large
  // tensor's pool offset. Starts to stage a large tensor.
  void PostFirstStep();

  // Checks that the ranks agree. For a large tensor, also reads and validates
  // the peers' pool offsets, maps their tensors, and settles the chunk size.
  absl::Status ReadFirstStep();

  // Returns whether the whole tensor travels in step 0.
  bool IsSmall() const;

  // Returns whether the large tensor of `rank` lies outside its pool. For a
  // peer, this is known only after ReadFirstStep.
  bool IsStaged(int rank) const { return pool_offsets_[rank] == kStaged; }

  // Returns whether `rank` contributes data: every rank of an allreduce does,
  // and the root of a broadcast.
  bool IsSource(int rank) const;

  void Post() { channel_.Post(operation_->signature); }

  // Computes a small operation's result from what the ranks posted in step 0.
  // Returns true, since the operation is then done.
  bool FinishSmall();

  // Runs `step` (1 or more) of a large allreduce, once all ranks have posted
  // the step before. Returns whether the operation is done.
  bool StepAllReduce(uint64_t step);

  // Runs `step` (1 or more) of a large broadcast, once all ranks have posted
  // the step before. Returns whether the operation is done.
  bool StepBroadcast(uint64_t step);

  // Copies to `target` the bytes that a broadcast's root staged at `staged`. If
  // this rank is their only reader, it may overwrite them.
  void ReadFromRoot(std::byte* staged, Bytes target) const;

  // Returns where `rank` puts a small tensor: in its message or its slot.
  std::byte* SmallPayload(int rank) const;

  // Returns the offsets in the tensor of chunk number `chunk`. The extent is
  // empty for a chunk past the end.
  Extent Chunk(uint64_t chunk) const;

  // Returns the offsets in the tensor of the part of `chunk` that this rank
  // reduces. Shares start a whole number of cache lines apart, so the last ones
  // may be short or empty.
  Extent OwnShare(uint64_t chunk) const;

  // Returns the offsets in the pooled tensor of `rank` that cover whole pages.
  // These are the only bytes that peers may write in place.
  Extent WholePages(int rank) const;

  // Returns where `rank` exposes the byte at `offset` of its allreduce tensor,
  // which lies in `chunk`. The length stops where a pooled tensor changes
  // between edge and whole pages; the caller must limit it to the chunk.
  ExposedBytes FindExposedBytes(int rank, uint64_t chunk, size_t offset) const;

  enum class Direction { kToSlot, kFromSlot };

  // Copies `chunk` between this rank's tensor and its slot for that chunk. Does
  // nothing unless this rank is a staged source and the chunk exists.
  void CopyChunk(uint64_t chunk, Direction direction) const;

  // Copies the edges of this rank's pooled tensor to or from its slot for step
  // 0: the leading edge in the slot's first page, and the trailing edge in its
  // second. A pooled rank stages nothing else, so that slot is not reused
  // during the operation.
  void CopyEdges(Direction direction) const;

  // Copies between `extent` of this rank's tensor and the bytes at `slot`.
  void CopyExtent(Extent extent, std::byte* slot, Direction direction) const;

  // Reduces this rank's share of `chunk` over all ranks, and writes the result
  // over each rank's input. Each cache line thus crosses between cores once in
  // each direction.
  void ReduceOwnShare(uint64_t chunk);

  Channel& channel_;
  const int rank_;
  const size_t page_size_;
  std::vector<absl::Span<std::byte>> pools_;
  const MapPool map_pool_;
  // Scratch space for the arguments of kernels::Reduce, one for each rank.
  std::vector<void*> operands_;

  // The operation in progress, and its tensor.
  const Operation* operation_ = nullptr;
  Bytes tensor_;
  // The channel's number for the operation's step 0.
  uint64_t first_step_ = 0;
  // The size of a slot if any source is staged, and otherwise
  // kInPlaceChunkBytes.
  size_t chunk_bytes_ = 0;
  // Indexed by rank: the offset of its large tensor in its pool, or kStaged.
  std::vector<uint64_t> pool_offsets_;
  Extent pages_open_to_peers_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_ALGORITHMS_COLLECTIVES_H_
