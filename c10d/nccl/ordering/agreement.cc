#include "tandem/c10d/nccl/ordering/agreement.h"

#include <algorithm>

#include "tandem/core/status.h"

namespace tandem::c10d::nccl {

void Agreement::Announce(Operation& operation) {
  const MutexLock lock(mutex_);
  pending_.push_back(&operation);
  if (pending_.size() == 1) QueueOwnTransfers();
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
  const MutexLock lock(mutex_);
  return CompareLocked();
}

absl::Status Agreement::CompareAndCheckForClosedPeers() {
  const MutexLock lock(mutex_);
  // Find the stragglers that have closed before comparing. Everything that such
  // a peer announced has already arrived, so if it is still a straggler
  // afterwards, it closed without issuing the operation.
  std::vector<int> closed = Stragglers();
  std::erase_if(closed, [&](int rank) { return !detector_.HasClosed(rank); });
  TANDEM_RETURN_IF_ERROR(CompareLocked());
  for (const int rank : Stragglers()) {
    if (std::ranges::count(closed, rank) > 0) {
      return detector_.members()[rank].ClosedTooSoon();
    }
  }
  return absl::OkStatus();
}

void Agreement::Abandon() {
  const MutexLock lock(mutex_);
  pending_.clear();
}

absl::Status Agreement::CompareLocked() {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    for (const Signature& note : detector_.TakeNotesFrom(rank)) {
      (IsCollective(note.kind)      ? peer.collectives
       : note.kind == OpKind::kSend ? peer.sends
                                    : peer.receives)
          .push_back(note);
    }
  }
  while (!pending_.empty()) {
    const Operation& operation = *pending_.front();
    for (Peer& peer : peers_) {
      TANDEM_RETURN_IF_ERROR(CompareTransfers(peer.own_sends, peer.receives));
      TANDEM_RETURN_IF_ERROR(CompareTransfers(peer.own_receives, peer.sends));
    }
    if (!Stragglers().empty()) break;
    const bool is_collective = IsCollective(operation.kind());
    if (is_collective) {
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
    agreed_below_[is_collective ? 1 : 0] = operation.signature.sequence + 1;
    pending_.pop_front();
    QueueOwnTransfers();
  }
  return absl::OkStatus();
}

void Agreement::QueueOwnTransfers() {
  if (pending_.empty()) return;
  for (Transfer& transfer : pending_.front()->transfers) {
    Peer& peer = peers_[transfer.peer];
    (transfer.sends ? peer.own_sends : peer.own_receives).push_back(&transfer);
  }
}

absl::Status Agreement::CompareTransfers(std::deque<Transfer*>& own,
                                         std::deque<Signature>& notes) const {
  for (; !own.empty() && !notes.empty(); own.pop_front(), notes.pop_front()) {
    Transfer& transfer = *own.front();
    const Signature& note = notes.front();
    const size_t bytes = transfer.bytes.size();
    TANDEM_RETURN_IF_ERROR(
        transfer.sends
            ? Transfer::CheckFit(rank_, transfer.dtype, bytes, transfer.peer,
                                 note.dtype(), note.count)
            : Transfer::CheckFit(transfer.peer, note.dtype(), note.count, rank_,
                                 transfer.dtype, bytes));
    transfer.done = true;
  }
  return absl::OkStatus();
}

bool Agreement::IsPending(const Operation& operation) const {
  const MutexLock lock(mutex_);
  return operation.signature.sequence >=
         agreed_below_[IsCollective(operation.kind()) ? 1 : 0];
}

std::vector<int> Agreement::Stragglers() const {
  std::vector<int> ranks;
  if (pending_.empty()) return ranks;
  const bool is_collective = IsCollective(pending_.front()->kind());
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer& peer = peers_[rank];
    if (is_collective ? peer.collectives.empty()
                      : !peer.own_sends.empty() || !peer.own_receives.empty()) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

}  // namespace tandem::c10d::nccl
