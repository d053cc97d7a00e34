#include "tandem/c10d/nccl/ordering/agreement.h"

#include <algorithm>

#include "tandem/core/status.h"

namespace tandem::c10d::nccl {

void Agreement::Announce(Operation& operation) {
  pending_.push_back(&operation);
  for (const Transfer& transfer : operation.transfers) {
    detector_.SendNote(transfer.peer,
                       {.sequence = operation.signature.sequence,
                        .count = transfer.bytes.size(),
                        .kind = transfer.sends ? OpKind::kSend : OpKind::kRecv,
                        .dtype_code = static_cast<uint8_t>(transfer.dtype)});
  }
  if (!IsCollective(operation.kind())) return;
  for (int rank = 0; rank < operation.ranks; ++rank) {
    if (rank != rank_) detector_.SendNote(rank, operation.signature);
  }
  detector_.SetLastCollective(operation.signature);
  peers_[rank_].collectives.push_back(operation.signature);
}

absl::Status Agreement::Compare() {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    for (const Signature& note : detector_.TakeNotesFrom(rank)) {
      (IsCollective(note.kind)      ? peer.collectives
       : note.kind == OpKind::kSend ? peer.sends
                                    : peer.receives)
          .push_back(note);
    }
  }
  for (; !pending_.empty(); pending_.pop_front()) {
    Operation& operation = *pending_.front();
    for (Transfer& transfer : operation.transfers) {
      TANDEM_RETURN_IF_ERROR(CompareTransfer(transfer));
    }
    if (!Stragglers().empty()) break;
    if (!IsCollective(operation.kind())) continue;
    std::vector<Signature> signatures;
    signatures.reserve(peers_.size());
    for (const Peer& peer : peers_) {
      signatures.push_back(peer.collectives.front());
    }
    // An operation on which the ranks disagree stays pending, so that every
    // later call returns the same error.
    TANDEM_RETURN_IF_ERROR(CheckAgreement(signatures));
    for (Peer& peer : peers_) peer.collectives.pop_front();
  }
  return absl::OkStatus();
}

absl::Status Agreement::CompareTransfer(Transfer& transfer) {
  Peer& peer = peers_[transfer.peer];
  std::deque<Signature>& notes = transfer.sends ? peer.receives : peer.sends;
  if (transfer.done || notes.empty()) return absl::OkStatus();
  const Signature& note = notes.front();
  const size_t bytes = transfer.bytes.size();
  TANDEM_RETURN_IF_ERROR(
      transfer.sends
          ? Transfer::CheckFit(rank_, transfer.dtype, bytes, transfer.peer,
                               note.dtype(), note.count)
          : Transfer::CheckFit(transfer.peer, note.dtype(), note.count, rank_,
                               transfer.dtype, bytes));
  notes.pop_front();
  transfer.done = true;
  return absl::OkStatus();
}

bool Agreement::IsPending(const Operation& operation) const {
  return std::ranges::find(pending_, &operation) != pending_.end();
}

std::vector<int> Agreement::Stragglers() const {
  std::vector<int> ranks;
  if (pending_.empty()) return ranks;
  const Operation& oldest = *pending_.front();
  for (const Transfer& transfer : oldest.transfers) {
    if (!transfer.done) ranks.push_back(transfer.peer);
  }
  for (int rank = 0; rank < oldest.ranks && IsCollective(oldest.kind());
       ++rank) {
    if (peers_[rank].collectives.empty()) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace tandem::c10d::nccl
