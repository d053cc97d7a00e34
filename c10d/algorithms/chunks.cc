#include "tandem/c10d/algorithms/chunks.h"

#include <algorithm>

namespace tandem::c10d::algorithms {
namespace {

// Chunks are no larger than this, which bounds scratch memory, unless the piece
// of a rank's part would then be too small to travel without being packed.
constexpr size_t kMaxChunkBytes = size_t{4} << 20;
constexpr size_t kMinPieceBytes = size_t{64} << 10;

// Cuts fall on multiples of this many elements, so that vectors stay aligned.
constexpr size_t kAlignment = 16;

// Returns where the `index`th of `parts` nearly equal parts of `count` starts.
size_t Cut(size_t count, size_t index, size_t parts) {
  if (index == parts) return count;
  const size_t start = count / parts * index + count % parts * index / parts;
  return start - start % kAlignment;
}

}  // namespace

Chunks::Chunks(const Operation& operation, const Topology& topology,
               size_t share_bytes)
    : operation_(operation),
      topology_(topology),
      has_parts_(operation.kind() > OpKind::kReduce),
      elements_(has_parts_ ? StartOfPart(operation.ranks)
                           : operation.signature.count) {
  const size_t chunk_bytes =
      std::max(std::min(topology.shares() * share_bytes, kMaxChunkBytes),
               has_parts_ ? operation.ranks * kMinPieceBytes : 0);
  const size_t bytes = elements_ * SizeOf(operation.signature.dtype());
  count_ = (bytes + chunk_bytes - 1) / chunk_bytes;
}

size_t Chunks::StartOfPart(int rank) const {
  const std::vector<size_t>& ends = operation_.input_ends.empty()
                                        ? operation_.output_ends
                                        : operation_.input_ends;
  if (ends.empty()) return rank * operation_.signature.count;
  return rank == 0 ? 0 : ends[rank - 1] / SizeOf(operation_.signature.dtype());
}

Piece Chunks::PieceOfPart(size_t chunk, int rank) const {
  const size_t start = StartOfPart(rank);
  const size_t length = StartOfPart(rank + 1) - start;
  const size_t begin = Cut(length, chunk, count_);
  return {rank, begin, start + begin, 0,
          Cut(length, chunk + 1, count_) - begin};
}

std::vector<size_t> Chunks::StartsOfShares(size_t chunk) const {
  if (!has_parts_) return {};
  std::vector<size_t> starts(topology_.shares() + 1);
  for (int share = 0; share < topology_.shares(); ++share) {
    starts[share + 1] = starts[share];
    for (int i = topology_.start_of_share(share);
         i < topology_.start_of_share(share + 1); ++i) {
      starts[share + 1] +=
          PieceOfPart(chunk, topology_.ranks_by_share()[i]).count;
    }
  }
  return starts;
}

std::vector<Piece> Chunks::PiecesOf(size_t chunk,
                                    const std::vector<size_t>& starts,
                                    ShareRange shares) const {
  std::vector<Piece> pieces;
  if (!has_parts_) {
    const size_t start = Cut(elements_, chunk, count_);
    const size_t length = Cut(elements_, chunk + 1, count_) - start;
    const size_t begin = Cut(length, shares.begin, topology_.shares());
    const size_t end = Cut(length, shares.end, topology_.shares());
    if (begin < end) {
      pieces.push_back({-1, 0, start + begin, begin, end - begin});
    }
    return pieces;
  }
  size_t in_chunk = starts[shares.begin];
  for (int i = topology_.start_of_share(shares.begin);
       i < topology_.start_of_share(shares.end); ++i) {
    Piece piece = PieceOfPart(chunk, topology_.ranks_by_share()[i]);
    piece.in_chunk = in_chunk;
    in_chunk += piece.count;
    if (piece.count > 0) pieces.push_back(piece);
  }
  return pieces;
}

}  // namespace tandem::c10d::algorithms
