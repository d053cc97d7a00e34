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
  divided_ = kind == OpKind::kScatter || kind == OpKind::kReduceScatter ||
             kind == OpKind::kAllToAll;
  // No longer even if there is room, since readers start only when it is whole.
  constexpr size_t kMaxPieceBytes = size_t{32} << 10;
  piece_bytes_ = std::min(kMaxPieceBytes,
                          std::bit_floor(channel_.slot_bytes() /
                                         (divided_ ? channel_.ranks() : 1)));
}

// Once all ranks have posted a step, they have read the one two before it,
// whose slot comes up again two steps on.
absl::StatusOr<Progress> StagedCollective::Advance() {
  const uint64_t posted = channel_.next_step() - first_step_;
  if (posted == 0) {
    PostFirstStep();
    return Progress::kMoved;
  }
  if (!channel_.AllPosted()) return Progress::kStalled;
  if (posted == 1) TANDEM_RETURN_IF_ERROR(ReadFirstStep());
  const bool done = posted >= steps_;
  if (!done) channel_.Post(operation_->signature);
  Drain(posted - 1);
  if (done) return Progress::kDone;
  Fill(posted + 1);
  return Progress::kMoved;
}

void StagedCollective::PostFirstStep() {
  size_t longest = 0;
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    longest = std::max(longest, operation_->To(peer).size());
  }
  steps_ = (longest + piece_bytes_ - 1) / piece_bytes_;
  std::memcpy(channel_.message(channel_.rank(), first_step_).payload.data(),
              &steps_, sizeof(steps_));
  Fill(0);
  channel_.Post(operation_->signature);
  Fill(1);
}

absl::Status StagedCollective::ReadFirstStep() {
  TANDEM_RETURN_IF_ERROR(channel_.CheckSignatures(operation_->signature));
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    if (peer == channel_.rank()) continue;
    uint64_t steps = 0;
    std::memcpy(&steps, channel_.message(peer, first_step_).payload.data(),
                sizeof(steps));
    steps_ = std::max(steps_, steps);
  }
  return absl::OkStatus();
}

void StagedCollective::Fill(uint64_t step) const {
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    const Bytes piece = Piece(operation_->To(peer), step);
    if (peer == channel_.rank() || piece.empty()) continue;
    std::memcpy(Place(channel_.rank(), peer, step), piece.data(), piece.size());
    if (!divided_) return;
  }
}

void StagedCollective::Drain(uint64_t step) {
  if (Reduces(operation_->kind())) return DrainByReducing(step);
  const int rank = channel_.rank();
  const bool is_sole_reader =
      operation_->kind() != OpKind::kAllGather || channel_.ranks() == 2;
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    const Bytes target = Piece(operation_->From(peer), step);
    std::byte* const source = Source(peer, step);
    if (target.empty() || target.data() == source) continue;
    if (peer != rank && is_sole_reader) {
      Take(source, target);
    } else {
      std::memcpy(target.data(), source, target.size());
    }
  }
}

void StagedCollective::DrainByReducing(uint64_t step) {
  const Bytes result = Piece(operation_->output, step);
  if (result.empty()) return;
  for (int peer = 0; peer < channel_.ranks(); ++peer) {
    operands_[peer] = results_[peer] = Source(peer, step);
  }
  results_[channel_.rank()] = result.data();
  const Signature& signature = operation_->signature;
  kernels::Reduce(signature.dtype(), signature.op(), operands_,
                  ReadersShouldWrite()
                      ? absl::MakeConstSpan(results_)
                      : absl::MakeConstSpan(&results_[channel_.rank()], 1),
                  result.size() / SizeOf(signature.dtype()));
}

std::byte* StagedCollective::Source(int peer, uint64_t step) const {
  const int rank = channel_.rank();
  return peer == rank ? Piece(operation_->To(rank), step).data()
                      : Place(peer, rank, step);
}

// Empty for a step past the end.
Bytes StagedCollective::Piece(Bytes bytes, uint64_t step) const {
  return bytes.subspan(std::min(step * piece_bytes_, bytes.size()),
                       piece_bytes_);
}

std::byte* StagedCollective::Place(int sender, int receiver,
                                   uint64_t step) const {
  return channel_.slot(sender, first_step_ + step) +
         (divided_ ? receiver * piece_bytes_ : 0);
}

}  // namespace tandem::c10d::shm
