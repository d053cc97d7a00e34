#ifndef TANDEM_C10D_SHM_ALGORITHMS_CHUNKED_ALLREDUCE_H_
#define TANDEM_C10D_SHM_ALGORITHMS_CHUNKED_ALLREDUCE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/shm/channel/channel.h"
#include "tandem/c10d/shm/channel/pools.h"

namespace tandem::c10d::shm {

// A half-open range of byte offsets, [begin, end).
struct Extent {
  size_t size() const { return end - begin; }

  size_t begin = 0;
  size_t end = 0;
};

// Runs an allreduce in which each rank reduces only a share of the tensor, so
// that it reads about twice the tensor's size however many ranks there are.
// Steps are counted here from the operation's first. Step 0 carries the
// signatures, which every rank compares before it uses any peer's data.
//
// The tensor is cut into chunks, one for each step, and each chunk into one
// share for each rank. A rank exposes a chunk, that is, makes it accessible to
// its peers, in one of two ways:
//
//   pooled  The tensor lies in the rank's pool, which all peers map. They
//           access it in place, at the offset that the rank posts in step 0.
//   staged  The tensor lies elsewhere. The rank copies each peer's share of
//           chunk k to its pair buffer for that peer and step k.
//
// Ranks may differ in this. A rank does the following for chunk k:
//
//   before it posts step k       exposes chunk k
//   once all have posted k       reduces its share of every rank's chunk k,
//                                writing the result over each input
//   once all have posted k + 1   copies chunk k back, if it is staged
//
// These stages overlap for successive chunks, so n chunks take n + 1 steps.
// Elements are always reduced in rank order, so the result's bits do not depend
// on the path.
//
// Failure. A peer that was stopped may resume and write to a pooled tensor
// after the operation has failed. The backend prevents harm by unmapping the
// tensor's pages from the pool, which is possible only for pages that hold
// nothing else. So peers write in place only to the whole pages inside a
// tensor. Its edges, the partial pages at each end, are staged.
//
// Thread-compatible. It makes no heap allocation after its construction,
// except to map more of a pool.
class ChunkedAllReduce {
 public:
  // Returns whether `operation` is an allreduce for which this algorithm is
  // faster than DirectCollective. That one takes a single step, but every rank
  // reads every tensor whole, which suits only a small tensor in a small group.
  static bool Suits(const Operation& operation) {
    constexpr size_t kMaxDirectBytes = size_t{8} << 10;
    return operation.kind() == OpKind::kAllReduce && operation.ranks > 1 &&
           operation.output.size() >
               (operation.ranks > StepBarrier::kFanIn ? 0 : kMaxDirectBytes);
  }

  ChunkedAllReduce(Channel& channel, Pools& pools);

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
  static constexpr uint64_t kStaged = UINT64_MAX;

  // A contiguous part of a rank's tensor, at the address where it is exposed.
  struct ExposedBytes {
    std::byte* data;
    size_t bytes;
  };

  // Posts step 0, with the tensor's pool offset, and starts to stage the
  // tensor.
  void PostFirstStep();

  // Checks that the ranks agree, settles the chunk size, and finds and maps the
  // peers' pooled tensors.
  absl::Status ReadFirstStep();

  // Returns whether the tensor of `rank` lies outside its pool. For a peer,
  // this is known only after ReadFirstStep, and only if this rank has a share.
  bool IsStaged(int rank) const { return pool_offsets_[rank] == kStaged; }

  // Returns the offsets in the tensor of chunk number `chunk`. The extent is
  // empty for a chunk past the end.
  Extent Chunk(uint64_t chunk) const;

  // Returns the offsets in the tensor of the part of `chunk` that `rank`
  // reduces. Shares start a whole number of cache lines apart, so the last ones
  // may be short or empty.
  Extent Share(int rank, uint64_t chunk) const;

  // Returns the offsets in the pooled tensor of `rank` that cover whole pages.
  // These are the only bytes that peers may write in place.
  Extent WholePages(int rank) const;

  // Returns where `rank` exposes the byte at `offset` of its tensor, which lies
  // in `share`, this rank's share of `chunk`. The length stops where a pooled
  // tensor changes between edge and whole pages; the caller must limit it to
  // the share.
  ExposedBytes FindExposedBytes(int rank, uint64_t chunk, Extent share,
                                size_t offset) const;

  enum class Direction { kToBuffer, kFromBuffer };

  // Copies the peers' shares of `chunk` between this rank's tensor and its pair
  // buffers. Does nothing unless this rank is staged and the chunk exists.
  void CopyChunk(uint64_t chunk, Direction direction) const;

  // Copies the edges of this rank's pooled tensor to or from its fan-out buffer
  // for step 0: the leading edge in the buffer's first page, and the trailing
  // edge in its second. Nothing else uses that buffer during the operation.
  void CopyEdges(Direction direction) const;

  // Copies between `extent` of this rank's tensor and the bytes at `buffer`.
  void CopyExtent(Extent extent, std::byte* buffer, Direction direction) const;

  // Reduces this rank's share of `chunk` over all ranks, and writes the result
  // over each rank's input. Each cache line thus crosses between cores once in
  // each direction.
  void ReduceOwnShare(uint64_t chunk);

  Channel& channel_;
  Pools& pools_;
  const int rank_;
  const size_t page_size_;
  // Scratch space for the arguments of kernels::Reduce, one for each rank.
  std::vector<void*> operands_;

  // The operation in progress, and its tensor.
  const Operation* operation_ = nullptr;
  Bytes tensor_;
  // The channel's number for the operation's step 0.
  uint64_t first_step_ = 0;
  size_t chunk_bytes_ = 0;
  // Indexed by rank: the offset of its tensor in its pool, or kStaged.
  std::vector<uint64_t> pool_offsets_;
  Extent pages_open_to_peers_;
};

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_ALGORITHMS_CHUNKED_ALLREDUCE_H_
