#include "tandem/c10d/shm/algorithms/staged_collective.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "tandem/c10d/shm/channel/cache_line.h"
#include "tandem/core/kernels/reduce.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {

void StagedCollective::Begin(const Operation& operation) {
  operation_ = &operation;
  first_step_ = channel_.next_step();
  const OpKind kind = operation.kind();
  has_piece_per_receiver_ = kind == OpKind::kScatter ||
                            kind == OpKind::kReduceScatter ||
                            kind == OpKind::kAllToAll;
  // Cap pieces at 32 KiB even if the slot is larger: a reader cannot start
  // until the whole piece is written.
  constexpr size_t kMaxPieceBytes = size_t{32} << 10;
  piece_bytes_ = std::min(
      kMaxPieceBytes,
      std::bit_floor(channel_.slot_bytes() /
                     (has_piece_per_receiver_ ? channel_.ranks() : 1)));
}

absl::StatusOr<Progress> StagedCollective::Advance() {
  const uint64_t posted = channel_.next_step() - first_step_;
  if (posted == 0) {
    PostFirstStep();
    return Progress::kMoved;
  }
  if (!channel_.AllPosted()) return Progress::kStalled;
  if (posted == 1) TANDEM_RETURN_IF_ERROR(ReadFirstStep());
  const bool done = posted >= total_steps_;
  if (!done) channel_.Post(operation_->signature);
  ReadPieces(posted - 1);
  if (done) return Progress::kDone;
  // This reuses the slot of step `posted` - 3. Every rank read that step before
  // it posted step `posted` - 1.
  WritePieces(posted + 1);
  return Progress::kMoved;
}

void StagedCollective::PostFirstStep() {
  size_t longest_send = 0;
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    longest_send = std::max(longest_send, operation_->To(peer).size());
  }
  total_steps_ = (longest_send + piece_bytes_ - 1) / piece_bytes_;
  std::memcpy(channel_.message(channel_.rank(), first_step_).payload.data(),
              &total_steps_, sizeof(total_steps_));
  WritePieces(0);
  channel_.Post(operation_->signature);
  WritePieces(1);
}

absl::Status StagedCollective::ReadFirstStep() {
  TANDEM_RETURN_IF_ERROR(channel_.CheckSignatures(operation_->signature));
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    if (peer == channel_.rank()) continue;
    uint64_t steps = 0;
    std::memcpy(&steps, channel_.message(peer, first_step_).payload.data(),
                sizeof(steps));
    total_steps_ = std::max(total_steps_, steps);
  }
  return absl::OkStatus();
}

void StagedCollective::WritePieces(uint64_t step) const {
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    const Bytes piece = Piece(operation_->To(peer), step);
    if (peer == channel_.rank() || piece.empty()) continue;
    std::memcpy(AddressInSlot(channel_.rank(), peer, step), piece.data(),
                piece.size());
    // One copy serves all receivers.
    if (!has_piece_per_receiver_) return;
  }
}

void StagedCollective::ReadPieces(uint64_t step) {
  if (Reduces(operation_->kind())) return ReducePieces(step);
  const int rank = channel_.rank();
  const bool is_sole_reader =
      operation_->kind() != OpKind::kAllGather || channel_.ranks() == 2;
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    const Bytes target = Piece(operation_->From(peer), step);
    std::byte* const source = PieceFrom(peer, step);
    if (target.empty() || target.data() == source) continue;
    if (peer != rank && is_sole_reader) {
      CopyAndDirtySource(source, target);
    } else {
      std::memcpy(target.data(), source, target.size());
    }
  }
}

void StagedCollective::ReducePieces(uint64_t step) {
  const Bytes result = Piece(operation_->output, step);
  if (result.empty()) return;
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    operands_[peer] = results_[peer] = PieceFrom(peer, step);
  }
  results_[channel_.rank()] = result.data();
  const Signature& signature = operation_->signature;
  // This rank is the only reader of these pieces. Where it helps, dirty their
  // cache lines by writing the result over them as well as to the output.
  kernels::Reduce(signature.dtype(), signature.op(), operands_,
                  ReadersShouldDirtyLines()
                      ? absl::MakeConstSpan(results_)
                      : absl::MakeConstSpan(&results_[channel_.rank()], 1),
                  result.size() / SizeOf(signature.dtype()));
}

std::byte* StagedCollective::PieceFrom(int peer, uint64_t step) const {
  const int rank = channel_.rank();
  return peer == rank ? Piece(operation_->To(rank), step).data()
                      : AddressInSlot(peer, rank, step);
}

Bytes StagedCollective::Piece(Bytes bytes, uint64_t step) const {
  return bytes.subspan(std::min(step * piece_bytes_, bytes.size()),
                       piece_bytes_);
}

std::byte* StagedCollective::AddressInSlot(int sender, int receiver,
                                           uint64_t step) const {
  return channel_.slot(sender, first_step_ + step) +
         (has_piece_per_receiver_ ? receiver * piece_bytes_ : 0);
}

}  // namespace tandem::c10d::shm
