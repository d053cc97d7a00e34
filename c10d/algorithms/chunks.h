#ifndef TANDEM_C10D_ALGORITHMS_CHUNKS_H_
#define TANDEM_C10D_ALGORITHMS_CHUNKS_H_

#include <cstddef>
#include <vector>

#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d::algorithms {

// A range of a Topology's shares.
struct ShareRange {
  // Returns the `index`th of `count` equal parts of this range.
  ShareRange Part(int index, int count) const {
    const int width = (end - begin) / count;
    return {begin + index * width, begin + (index + 1) * width};
  }

  int begin = 0;
  int end = 0;
};

// Consecutive elements of one chunk.
struct Piece {
  // The rank whose part they are in, or -1 if the collective has no parts.
  int rank;
  // Where they start in that part, and in the tensor that has all parts.
  size_t in_part;
  size_t in_tensor;
  // Where they start in the chunk, which holds its shares in order.
  size_t in_chunk;
  size_t count;
};

// Cuts the data of a collective into chunks, and each chunk into shares. All
// ranks get the same cuts. Positions and sizes are in elements.
//
// If the collective has one tensor, a chunk is a range of it, with shares of
// equal size. If each rank has a part, a chunk has a piece of every part, and a
// share has the pieces of the ranks that own it.
//
// Immutable. The arguments of the constructor must outlive it.
class Chunks {
 public:
  // A share of a chunk has about `share_bytes`, or less if there are many
  // shares.
  Chunks(const Operation& operation, const Topology& topology,
         size_t share_bytes);

  size_t count() const { return count_; }

  // Returns how many elements `chunk` has before each share, and then in all.
  // It returns nothing if the collective has one tensor.
  std::vector<size_t> StartsOfShares(size_t chunk) const;

  // Returns the pieces of `shares` in `chunk`, in order and with no empty one.
  // `starts` are the chunk's StartsOfShares.
  std::vector<Piece> PiecesOf(size_t chunk, const std::vector<size_t>& starts,
                              ShareRange shares) const;

  // Returns the piece of the part of `rank` in `chunk`, with no `in_chunk`.
  Piece PieceOfPart(size_t chunk, int rank) const;

 private:
  // Returns where the part of `rank` starts. `rank` may be the group's size.
  size_t StartOfPart(int rank) const;

  const Operation& operation_;
  const Topology& topology_;
  const bool has_parts_;
  size_t elements_;  // Of the whole tensor.
  size_t count_;
};

}  // namespace tandem::c10d::algorithms

#endif  // TANDEM_C10D_ALGORITHMS_CHUNKS_H_
