#include "tandem/c10d/shm/algorithms/chunked_allreduce.h"

#include <algorithm>
#include <cstring>

#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/core/kernels/reduce.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {
namespace {

// The rough chunk size when no rank stages its tensor. Shares then need not fit
// in a buffer, and chunks serve only to bound the time that one step takes.
constexpr size_t kInPlaceChunkBytes = size_t{4} << 20;

}  // namespace

ChunkedAllReduce::ChunkedAllReduce(Channel& channel, Pools& pools)
    : channel_(channel),
      pools_(pools),
      rank_(channel.rank()),
      page_size_(PageSize()),
      operands_(channel.ranks()),
      pool_offsets_(channel.ranks()) {}

void ChunkedAllReduce::Begin(const Operation& operation) {
  operation_ = &operation;
  tensor_ = operation.output;
  first_step_ = channel_.next_step();
}

absl::StatusOr<Progress> ChunkedAllReduce::Advance() {
  const uint64_t step = channel_.next_step() - first_step_;
  if (step == 0) {
    PostFirstStep();
    return Progress::kMoved;
  }
  if (!channel_.AllPosted()) return Progress::kStalled;
  if (step == 1) TANDEM_RETURN_IF_ERROR(ReadFirstStep());

  // Every rank has exposed chunk `step` - 1, and has reduced its share of chunk
  // `step` - 2.
  if (step >= 2) CopyChunk(step - 2, Direction::kFromBuffer);
  if (Chunk(step - 1).size() == 0) {
    if (!IsStaged(rank_)) CopyEdges(Direction::kFromBuffer);
    pages_open_to_peers_ = {};
    return Progress::kDone;
  }
  ReduceOwnShare(step - 1);
  channel_.Post(operation_->signature);
  CopyChunk(step + 1, Direction::kToBuffer);
  return Progress::kMoved;
}

void ChunkedAllReduce::PostFirstStep() {
  // A tensor that is smaller than a page is all edge, so it might as well be
  // staged.
  const uint64_t offset = pool_offsets_[rank_] =
      tensor_.size() < page_size_ ? kStaged
                                  : pools_.OffsetOf(tensor_).value_or(kStaged);
  std::memcpy(channel_.message(rank_, first_step_).payload.data(), &offset,
              sizeof(offset));
  chunk_bytes_ =
      channel_.ranks() * Channel::PieceBytes(tensor_.size() / channel_.ranks(),
                                             channel_.pair_buffer_bytes());
  if (!IsStaged(rank_)) {
    CopyEdges(Direction::kToBuffer);
    const Extent pages = WholePages(rank_);
    pages_open_to_peers_ = {offset + pages.begin, offset + pages.end};
  }
  // Staging runs one chunk ahead of the posts, so that copying overlaps with
  // the wait for the peers.
  CopyChunk(0, Direction::kToBuffer);
  channel_.Post(operation_->signature, {.is_staged = IsStaged(rank_)});
  CopyChunk(1, Direction::kToBuffer);
}

absl::Status ChunkedAllReduce::ReadFirstStep() {
  const absl::StatusOr<SendPlan> merged_plan =
      channel_.Agree(operation_->signature, {.is_staged = IsStaged(rank_)});
  if (!merged_plan.ok()) {
    // Every rank finds the same disagreement, so no peer will write the tensor.
    pages_open_to_peers_ = {};
    return merged_plan.status();
  }
  const size_t ranks = channel_.ranks();
  if (!merged_plan->is_staged) {
    chunk_bytes_ = ranks * RoundUp(kInPlaceChunkBytes / ranks, kCacheLine);
  }
  // A rank with no share needs nothing from its peers' messages. With a small
  // tensor in a large group, that is most ranks. Every rank has a share of a
  // full chunk, so one with no share of the first chunk has none at all.
  if (Share(rank_, 0).size() == 0) return absl::OkStatus();
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    if (peer == rank_) continue;
    std::memcpy(&pool_offsets_[peer],
                channel_.message(peer, first_step_).payload.data(),
                sizeof(uint64_t));
    if (IsStaged(peer)) continue;
    TANDEM_RETURN_IF_ERROR(
        pools_.Map(peer, pool_offsets_[peer], tensor_.size()));
  }
  return absl::OkStatus();
}

Extent ChunkedAllReduce::Chunk(uint64_t chunk) const {
  return {std::min(chunk * chunk_bytes_, tensor_.size()),
          std::min((chunk + 1) * chunk_bytes_, tensor_.size())};
}

Extent ChunkedAllReduce::Share(int rank, uint64_t chunk) const {
  const Extent whole = Chunk(chunk);
  const size_t ranks = channel_.ranks();
  const size_t share = RoundUp((whole.size() + ranks - 1) / ranks, kCacheLine);
  return {std::min(whole.begin + rank * share, whole.end),
          std::min(whole.begin + (rank + 1) * share, whole.end)};
}

Extent ChunkedAllReduce::WholePages(int rank) const {
  const size_t begin = pool_offsets_[rank];
  const size_t end = begin + tensor_.size();
  const size_t pages_begin = std::min(RoundUp(begin, page_size_), end);
  return {pages_begin - begin,
          std::max(RoundDown(end, page_size_), pages_begin) - begin};
}

ChunkedAllReduce::ExposedBytes ChunkedAllReduce::FindExposedBytes(
    int rank, uint64_t chunk, Extent share, size_t offset) const {
  const size_t rest = tensor_.size() - offset;
  if (IsStaged(rank)) {
    // This rank's own share is never staged.
    if (rank == rank_) return {tensor_.data() + offset, rest};
    return {channel_.pair_buffer(rank, rank_, first_step_ + chunk) +
                (offset - share.begin),
            rest};
  }
  const Extent pages = WholePages(rank);
  std::byte* const edges = channel_.fan_out_buffer(rank, first_step_);
  if (offset < pages.begin) return {edges + offset, pages.begin - offset};
  if (offset >= pages.end) {
    return {edges + page_size_ + (offset - pages.end), rest};
  }
  return {pools_.At(rank, pool_offsets_[rank] + offset), pages.end - offset};
}

void ChunkedAllReduce::CopyChunk(uint64_t chunk, Direction direction) const {
  if (!IsStaged(rank_)) return;
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    const Extent share = Share(peer, chunk);
    if (share.size() == 0) return;
    if (peer == rank_) continue;
    CopyExtent(share, channel_.pair_buffer(rank_, peer, first_step_ + chunk),
               direction);
  }
}

void ChunkedAllReduce::CopyEdges(Direction direction) const {
  const Extent pages = WholePages(rank_);
  std::byte* const edges = channel_.fan_out_buffer(rank_, first_step_);
  CopyExtent({0, pages.begin}, edges, direction);
  CopyExtent({pages.end, tensor_.size()}, edges + page_size_, direction);
}

void ChunkedAllReduce::CopyExtent(Extent extent, std::byte* buffer,
                                  Direction direction) const {
  const Bytes bytes = tensor_.subspan(extent.begin, extent.size());
  if (direction == Direction::kToBuffer) {
    std::memcpy(buffer, bytes.data(), bytes.size());
  } else {
    std::memcpy(bytes.data(), buffer, bytes.size());
  }
}

void ChunkedAllReduce::ReduceOwnShare(uint64_t chunk) {
  const Signature& signature = operation_->signature;
  const Extent share = Share(rank_, chunk);
  // Each iteration reduces the longest range that is contiguous on all ranks.
  for (size_t offset = share.begin; offset < share.end;) {
    size_t bytes = share.end - offset;
    for (int rank = 0; rank < channel_.ranks(); ++rank) {
      const ExposedBytes exposed = FindExposedBytes(rank, chunk, share, offset);
      operands_[rank] = exposed.data;
      bytes = std::min(bytes, exposed.bytes);
    }
    kernels::Reduce(signature.dtype(), signature.op(),
                    {operands_.data(), operands_.size()}, operands_,
                    bytes / SizeOf(signature.dtype()));
    offset += bytes;
  }
}

}  // namespace tandem::c10d::shm
