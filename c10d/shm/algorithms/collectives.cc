#include "tandem/c10d/shm/algorithms/collectives.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/core/kernels/reduce.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {
namespace {

// The largest tensor that travels whole in step 0. Up to this size, one step in
// which every rank reads everything is faster than two steps in which each rank
// reads only its share.
constexpr size_t kMaxSmallBytes = size_t{8} << 10;

// The chunk size when no rank stages its tensor. Chunks then need not fit in a
// slot, and serve only to bound the time that one step takes.
constexpr size_t kInPlaceChunkBytes = size_t{4} << 20;

}  // namespace

Collectives::Collectives(Channel& channel,
                         std::vector<absl::Span<std::byte>> pools,
                         MapPool map_pool)
    : channel_(channel),
      rank_(channel.rank()),
      page_size_(PageSize()),
      pools_(std::move(pools)),
      map_pool_(std::move(map_pool)),
      operands_(channel.ranks()),
      pool_offsets_(channel.ranks()) {}

void Collectives::Begin(const Operation& operation) {
  operation_ = &operation;
  tensor_ = operation.tensor();
  first_step_ = channel_.next_step();
}

absl::StatusOr<Progress> Collectives::Advance() {
  if (channel_.ranks() == 1) return Progress::kDone;
  const uint64_t step = channel_.next_step() - first_step_;
  if (step == 0) {
    PostFirstStep();
    return Progress::kMoved;
  }
  if (!channel_.AllPosted()) return Progress::kStalled;
  if (step == 1) TANDEM_RETURN_IF_ERROR(ReadFirstStep());
  const bool done = IsSmall() ? FinishSmall()
                    : operation_->signature.kind == OpKind::kAllReduce
                        ? StepAllReduce(step)
                        : StepBroadcast(step);
  return done ? Progress::kDone : Progress::kMoved;
}

bool Collectives::IsSmall() const { return tensor_.size() <= kMaxSmallBytes; }

bool Collectives::IsSource(int rank) const {
  return operation_->signature.kind == OpKind::kAllReduce ||
         rank == operation_->signature.root;
}

void Collectives::PostFirstStep() {
  const size_t bytes = tensor_.size();
  if (IsSmall()) {
    if (bytes > 0 && IsSource(rank_)) {
      std::memcpy(SmallPayload(rank_), tensor_.data(), bytes);
    }
    return Post();
  }

  // Tell the peers where the tensor lies in this rank's pool, if it does. An
  // address below the pool wraps around to a huge offset.
  const absl::Span<std::byte> pool = pools_[rank_];
  const uint64_t offset = reinterpret_cast<uintptr_t>(tensor_.data()) -
                          reinterpret_cast<uintptr_t>(pool.data());
  pool_offsets_[rank_] =
      offset < pool.size() && bytes <= pool.size() - offset ? offset : kStaged;
  std::memcpy(channel_.message(rank_, first_step_).payload.data(),
              &pool_offsets_[rank_], sizeof(uint64_t));

  chunk_bytes_ = channel_.slot_bytes();
  if (!IsStaged(rank_) && operation_->signature.kind == OpKind::kAllReduce) {
    CopyEdges(Direction::kToSlot);
    const Extent pages = WholePages(rank_);
    pages_open_to_peers_ = {offset + pages.begin, offset + pages.end};
  }
  // Staging runs one chunk ahead of the posts, so that copying overlaps with
  // the wait for the peers.
  CopyChunk(0, Direction::kToSlot);
  Post();
  CopyChunk(1, Direction::kToSlot);
}

absl::Status Collectives::ReadFirstStep() {
  const int ranks = channel_.ranks();
  if (absl::Status status = channel_.CheckSignatures(operation_->signature);
      !status.ok()) {
    // Every rank finds the same disagreement, so no peer will write the tensor.
    pages_open_to_peers_ = {};
    return status;
  }
  if (IsSmall()) return absl::OkStatus();

  bool any_staged = false;
  for (int rank = 0; rank < ranks; ++rank) {
    std::memcpy(&pool_offsets_[rank],
                channel_.message(rank, first_step_).payload.data(),
                sizeof(uint64_t));
    if (!IsSource(rank)) continue;
    if (IsStaged(rank)) {
      any_staged = true;
      continue;
    }
    const size_t end = pool_offsets_[rank] + tensor_.size();
    const bool wraps_around = end < tensor_.size();
    if (!wraps_around && end <= pools_[rank].size()) continue;
    if (wraps_around || map_pool_ == nullptr) {
      return DataLoss("rank %d named bytes outside its pool", rank);
    }
    TANDEM_ASSIGN_OR_RETURN(pools_[rank], map_pool_(rank, end));
  }
  if (!any_staged) chunk_bytes_ = kInPlaceChunkBytes;
  return absl::OkStatus();
}

bool Collectives::FinishSmall() {
  const Signature& signature = operation_->signature;
  if (tensor_.empty()) return true;
  void* const own = tensor_.data();
  if (signature.kind == OpKind::kAllReduce) {
    for (int rank = 0; rank < channel_.ranks(); ++rank) {
      operands_[rank] = rank == rank_ ? own : SmallPayload(rank);
    }
    // With two ranks, this rank is the only reader of the peer's slot. It can
    // dirty the slot's cache lines by writing the result there too.
    const bool dirties_peer_slot = channel_.ranks() == 2 &&
                                   tensor_.size() >= kCacheLine &&
                                   ReadersShouldDirtyLines();
    kernels::Reduce(signature.dtype(), signature.op(),
                    {operands_.data(), operands_.size()},
                    dirties_peer_slot ? absl::MakeConstSpan(operands_)
                                      : absl::MakeConstSpan(&own, 1),
                    signature.count);
  } else if (rank_ != signature.root) {
    ReadFromRoot(SmallPayload(signature.root), tensor_);
  }
  return true;
}

bool Collectives::StepAllReduce(uint64_t step) {
  // Every rank has exposed chunk `step` - 1, and has reduced its share of chunk
  // `step` - 2.
  const bool done = Chunk(step - 1).size() == 0;
  if (!done) {
    ReduceOwnShare(step - 1);
    Post();
  }
  if (step >= 2) CopyChunk(step - 2, Direction::kFromSlot);
  CopyChunk(step + 1, Direction::kToSlot);
  if (done && !IsStaged(rank_)) {
    CopyEdges(Direction::kFromSlot);
    pages_open_to_peers_ = {};
  }
  return done;
}

bool Collectives::StepBroadcast(uint64_t step) {
  // The root has exposed chunk `step` - 1, and the other ranks have read chunk
  // `step` - 2.
  const int root = operation_->signature.root;
  const Extent chunk = Chunk(step - 1);
  if (chunk.size() == 0) return true;
  if (rank_ != root) {
    const Bytes target = tensor_.subspan(chunk.begin, chunk.size());
    if (IsStaged(root)) {
      ReadFromRoot(channel_.slot(root, first_step_ + step - 1), target);
    } else {
      std::memcpy(target.data(),
                  pools_[root].data() + pool_offsets_[root] + chunk.begin,
                  target.size());
    }
  }
  // A staged root's tensor is free once its last chunk is in a slot. A pooled
  // root needs one more step, to learn that its peers have finished reading.
  if (IsStaged(root) && chunk.end == tensor_.size()) return true;
  Post();
  CopyChunk(step + 1, Direction::kToSlot);
  return false;
}

void Collectives::ReadFromRoot(std::byte* staged, Bytes target) const {
  if (channel_.ranks() == 2) return CopyAndDirtySource(staged, target);
  std::memcpy(target.data(), staged, target.size());
}

std::byte* Collectives::SmallPayload(int rank) const {
  return tensor_.size() <= sizeof(StepMessage::payload)
             ? channel_.message(rank, first_step_).payload.data()
             : channel_.slot(rank, first_step_);
}

Extent Collectives::Chunk(uint64_t chunk) const {
  return {std::min(chunk * chunk_bytes_, tensor_.size()),
          std::min((chunk + 1) * chunk_bytes_, tensor_.size())};
}

Extent Collectives::OwnShare(uint64_t chunk) const {
  const Extent whole = Chunk(chunk);
  const size_t ranks = channel_.ranks();
  const size_t share = RoundUp((whole.size() + ranks - 1) / ranks, kCacheLine);
  return {std::min(whole.begin + rank_ * share, whole.end),
          std::min(whole.begin + (rank_ + 1) * share, whole.end)};
}

Extent Collectives::WholePages(int rank) const {
  const size_t begin = pool_offsets_[rank];
  const size_t end = begin + tensor_.size();
  const size_t pages_begin = std::min(RoundUp(begin, page_size_), end);
  return {pages_begin - begin,
          std::max(RoundDown(end, page_size_), pages_begin) - begin};
}

Collectives::ExposedBytes Collectives::FindExposedBytes(int rank,
                                                        uint64_t chunk,
                                                        size_t offset) const {
  const size_t rest = tensor_.size() - offset;
  if (IsStaged(rank)) {
    // This rank's own share is never staged: see CopyChunk.
    if (rank == rank_) return {tensor_.data() + offset, rest};
    return {channel_.slot(rank, first_step_ + chunk) +
                (offset - Chunk(chunk).begin),
            rest};
  }
  const Extent pages = WholePages(rank);
  std::byte* const edges = channel_.slot(rank, first_step_);
  if (offset < pages.begin) return {edges + offset, pages.begin - offset};
  if (offset >= pages.end) {
    return {edges + page_size_ + (offset - pages.end), rest};
  }
  return {pools_[rank].data() + pool_offsets_[rank] + offset,
          pages.end - offset};
}

void Collectives::CopyChunk(uint64_t chunk, Direction direction) const {
  if (!IsStaged(rank_) || !IsSource(rank_)) return;
  const Extent whole = Chunk(chunk);
  std::byte* const slot = channel_.slot(rank_, first_step_ + chunk);
  if (operation_->signature.kind != OpKind::kAllReduce) {
    return CopyExtent(whole, slot, direction);
  }
  // Skip this rank's own share, which no peer reads or writes.
  const Extent own = OwnShare(chunk);
  CopyExtent({whole.begin, own.begin}, slot, direction);
  CopyExtent({own.end, whole.end}, slot + (own.end - whole.begin), direction);
}

void Collectives::CopyEdges(Direction direction) const {
  const Extent pages = WholePages(rank_);
  std::byte* const edges = channel_.slot(rank_, first_step_);
  CopyExtent({0, pages.begin}, edges, direction);
  CopyExtent({pages.end, tensor_.size()}, edges + page_size_, direction);
}

void Collectives::CopyExtent(Extent extent, std::byte* slot,
                             Direction direction) const {
  std::byte* const tensor = tensor_.data() + extent.begin;
  if (direction == Direction::kToSlot) {
    std::memcpy(slot, tensor, extent.size());
  } else {
    std::memcpy(tensor, slot, extent.size());
  }
}

void Collectives::ReduceOwnShare(uint64_t chunk) {
  const Signature& signature = operation_->signature;
  const Extent share = OwnShare(chunk);
  // Each iteration reduces the longest range that is contiguous on all ranks.
  for (size_t offset = share.begin; offset < share.end;) {
    size_t bytes = share.end - offset;
    for (int rank = 0; rank < channel_.ranks(); ++rank) {
      const ExposedBytes exposed = FindExposedBytes(rank, chunk, offset);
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
