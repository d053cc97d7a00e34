#include "tandem/c10d/shm/algorithms/direct_collective.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/core/kernels/reduce.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {
namespace {

// A sender whose parts are all this small stages them even from its pool. The
// copy takes less time than the extra step that reading in place needs.
constexpr size_t kMaxAlwaysStagedBytes = size_t{8} << 10;

}  // namespace

DirectCollective::DirectCollective(Channel& channel, Pools& pools)
    : channel_(channel),
      pools_(pools),
      rank_(channel.rank()),
      ranks_(channel.ranks()),
      operands_(ranks_),
      results_(ranks_) {
  sends_.reserve(ranks_);
  receives_.reserve(ranks_);
}

absl::StatusOr<Progress> DirectCollective::Advance() {
  if (phase_ == Phase::kUnposted) {
    PostFirstStep();
    phase_ = Phase::kAgreeing;
    return Progress::kMoved;
  }
  if (!channel_.AllPosted()) return Progress::kStalled;
  if (phase_ == Phase::kAwaitingReaders) return Progress::kDone;
  if (phase_ == Phase::kAgreeing) {
    TANDEM_RETURN_IF_ERROR(ReadFirstStep());
    phase_ = Phase::kReading;
  }

  const uint64_t index = next_piece_++;
  const bool is_last = next_piece_ >= merged_plan_.pieces;
  if (!is_last && merged_plan_.is_staged) channel_.Post(operation_->signature);
  if (Reduces(operation_->kind())) {
    ReducePieces(index);
  } else {
    CopyPieces(index);
  }
  if (!is_last) {
    if (plan_.is_staged) WritePieces(index + 2);
    return Progress::kMoved;
  }
  if (!merged_plan_.is_pooled) return Progress::kDone;
  channel_.Post(operation_->signature);
  phase_ = Phase::kAwaitingReaders;
  return Progress::kMoved;
}

inline void DirectCollective::AddPart(std::vector<Part>& parts, int peer,
                                      Bytes bytes) {
  // Fill the entry in place. Copying one that was just built would stall the
  // core until its stores had reached the cache.
  Part& part = parts.emplace_back();
  part.peer = peer;
  part.bytes = bytes;
}

inline void DirectCollective::ListParts() {
  const Operation& operation = *operation_;
  const OpKind kind = operation.kind();
  has_part_per_receiver_ = kind == OpKind::kScatter ||
                           kind == OpKind::kReduceScatter ||
                           kind == OpKind::kAllToAll;
  has_one_reader_per_part_ = ranks_ == 2 || has_part_per_receiver_ ||
                             kind == OpKind::kReduce || kind == OpKind::kGather;
  sends_.clear();
  receives_.clear();
  own_input_ = {};
  if (!operation.input.empty()) {
    own_input_ = operation.To(rank_);
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      const Bytes bytes = operation.To(peer);
      if (bytes.empty()) continue;
      AddPart(sends_, peer, bytes);
      if (!has_part_per_receiver_) break;
    }
  }
  if (operation.output.empty()) return;
  for (int peer = 0; peer < ranks_; ++peer) {
    const Bytes bytes = operation.From(peer);
    if (!bytes.empty()) AddPart(receives_, peer, bytes);
  }
}

inline void DirectCollective::PostFirstStep() {
  first_step_ = channel_.next_step();
  next_piece_ = 0;
  ListParts();
  size_t longest = 0;
  uint64_t pieces = PieceCount(own_input_.size());
  for (const Part& part : sends_) {
    longest = std::max(longest, part.bytes.size());
    pieces = std::max(pieces, PieceCount(part.bytes.size()));
  }
  // An allreduce overwrites its input, so peers cannot read that in place.
  const std::optional<uint64_t> input_offset =
      longest > kMaxAlwaysStagedBytes &&
              operation_->kind() != OpKind::kAllReduce
          ? pools_.OffsetOf(operation_->input)
          : std::nullopt;
  plan_ = {.pieces = static_cast<uint32_t>(pieces),
           .is_staged = !input_offset && !sends_.empty(),
           .is_pooled = input_offset.has_value()};

  if (input_offset) {
    for (const Part& part : sends_) {
      const uint64_t offset =
          *input_offset + (part.bytes.data() - operation_->input.data());
      std::memcpy(StagingAddress(rank_, part.peer, part.bytes.size(), 0),
                  &offset, sizeof(offset));
    }
  }
  if (plan_.is_staged) WritePieces(0);
  channel_.Post(operation_->signature, plan_);
  if (plan_.is_staged && pieces > 1) WritePieces(1);
}

inline absl::Status DirectCollective::ReadFirstStep() {
  TANDEM_ASSIGN_OR_RETURN(merged_plan_,
                          channel_.Agree(operation_->signature, plan_));
  if (!merged_plan_.is_pooled) return absl::OkStatus();
  for (Part& part : receives_) {
    if (part.peer == rank_ ||
        !channel_.message(part.peer, first_step_).plan.is_pooled) {
      continue;
    }
    std::memcpy(&part.pool_offset,
                StagingAddress(part.peer, rank_, part.bytes.size(), 0),
                sizeof(part.pool_offset));
    TANDEM_RETURN_IF_ERROR(
        pools_.Map(part.peer, part.pool_offset, part.bytes.size()));
  }
  return absl::OkStatus();
}

inline void DirectCollective::WritePieces(uint64_t index) const {
  for (const Part& part : sends_) {
    const Bytes piece = Piece(part.bytes, index);
    std::byte* const target =
        StagingAddress(rank_, part.peer, part.bytes.size(), index);
    if (has_one_reader_per_part_) {
      std::memcpy(target, piece.data(), piece.size());
    } else {
      CopyForManyReaders(piece.data(), {target, piece.size()});
    }
  }
}

inline void DirectCollective::CopyPieces(uint64_t index) const {
  for (const Part& part : receives_) {
    const Bytes piece = Piece(part.bytes, index);
    std::byte* const source = SourceOf(part, piece, index);
    if (IsSoleReaderOf(part)) {
      CopyAndDirtySource(source, piece);
    } else if (source != piece.data()) {
      CopyToTensor(source, piece);
    }
  }
}

inline void DirectCollective::ReducePieces(uint64_t index) {
  const Bytes result = Piece(operation_->output, index);
  if (result.empty()) return;
  size_t num_results = 0;
  results_[num_results++] = result.data();
  for (const Part& part : receives_) {
    std::byte* const source = SourceOf(part, result, index);
    operands_[part.peer] = source;
    // Where it helps, dirty a buffer's cache lines by writing the result over
    // them too.
    if (result.size() >= kCacheLine && ReadersShouldDirtyLines() &&
        IsSoleReaderOf(part)) {
      results_[num_results++] = source;
    }
  }
  const Signature& signature = operation_->signature;
  kernels::Reduce(signature.dtype(), signature.op(), operands_,
                  {results_.data(), num_results},
                  result.size() >> std::countr_zero(SizeOf(signature.dtype())));
}

inline size_t DirectCollective::PieceBytes(size_t part_bytes) const {
  return Channel::PieceBytes(part_bytes, has_part_per_receiver_
                                             ? channel_.pair_buffer_bytes()
                                             : Channel::kMaxBufferBytes);
}

inline uint64_t DirectCollective::PieceCount(size_t part_bytes) const {
  const size_t piece_bytes = PieceBytes(part_bytes);
  return (part_bytes + piece_bytes - 1) >> std::countr_zero(piece_bytes);
}

inline Bytes DirectCollective::Piece(Bytes part, uint64_t index) const {
  const size_t piece_bytes = PieceBytes(part.size());
  return part.subspan(std::min(index * piece_bytes, part.size()), piece_bytes);
}

inline std::byte* DirectCollective::SourceOf(const Part& part, Bytes piece,
                                             uint64_t index) const {
  const size_t offset = piece.data() - part.bytes.data();
  if (part.peer == rank_) return own_input_.data() + offset;
  if (part.pool_offset != kStaged) {
    return pools_.At(part.peer, part.pool_offset + offset);
  }
  return StagingAddress(part.peer, rank_, part.bytes.size(), index);
}

inline std::byte* DirectCollective::StagingAddress(int sender, int receiver,
                                                   size_t part_bytes,
                                                   uint64_t index) const {
  const uint64_t step = first_step_ + index;
  const bool has_one_part = !has_part_per_receiver_ || ranks_ == 2;
  if (has_one_part && part_bytes <= sizeof(StepMessage::payload)) {
    return channel_.message(sender, step).payload.data();
  }
  if (has_one_part && ranks_ > 2) return channel_.fan_out_buffer(sender, step);
  // The two ranks trade buffers each time round the pipeline. A rank then
  // writes to the buffer that it last read, which is still in its own cache.
  const bool is_traded = step / kPipelineDepth % 2 == 1;
  return is_traded ? channel_.pair_buffer(receiver, sender, step)
                   : channel_.pair_buffer(sender, receiver, step);
}

inline bool DirectCollective::IsSoleReaderOf(const Part& part) const {
  return has_one_reader_per_part_ && part.peer != rank_ &&
         part.pool_offset == kStaged;
}

}  // namespace tandem::c10d::shm
