#include "tandem/c10d/nccl/ordering/agreement.h"

#include <algorithm>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d::nccl {
namespace {

// The kind of a note that withdraws operations. A batch is announced as its
// transfers, so no other note has it. The note's `sequence` is that of the
// first collective withdrawn, and its `count` is nonzero if transfers are
// withdrawn.
constexpr OpKind kWithdrawal = OpKind::kBatch;

}  // namespace

void Agreement::Announce(Operation& operation) {
  const MutexLock lock(mutex_);
  if (has_failed_) return;
  if (IsCollective(operation.kind())) {
    unconfirmed_collectives_.insert(operation.signature.sequence);
  } else {
    ++unconfirmed_transfers_;
  }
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

absl::Status Agreement::BlameStragglers(const Operation* operation) {
  const MutexLock lock(mutex_);
  if (operation == nullptr && !pending_.empty()) operation = pending_.front();
  // With nothing pending no rank is behind, but one may have stopped.
  return detector_.BlameStragglers(
      operation != nullptr ? *operation : Operation(), std::nullopt);
}

void Agreement::Fail(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  if (std::exchange(has_failed_, true)) return;
  pending_.clear();
  const Signature withdrawal = {
      .sequence = unconfirmed_collectives_.empty()
                      ? UINT64_MAX
                      : *unconfirmed_collectives_.begin(),
      .count = unconfirmed_transfers_,
      .kind = kWithdrawal};
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank != rank_) detector_.SendNote(rank, withdrawal);
  }
  detector_.ReportFailure(cause);
}

absl::Status Agreement::CompareLocked() {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    for (const Signature& note : detector_.TakeNotesFrom(rank)) {
      if (note.kind == kWithdrawal) {
        first_withdrawn_ = std::min(first_withdrawn_, note.sequence);
        peer.has_withdrawn_transfers = note.count != 0;
        continue;
      }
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

bool Agreement::TryToConfirm(const Operation& operation) {
  const MutexLock lock(mutex_);
  const uint64_t sequence = operation.signature.sequence;
  if (IsCollective(operation.kind())) {
    if (sequence >= std::min(agreed_below_[1], first_withdrawn_)) return false;
    unconfirmed_collectives_.erase(sequence);
    return true;
  }
  if (sequence >= agreed_below_[0]) return false;
  for (const Transfer& transfer : operation.transfers) {
    if (peers_[transfer.peer].has_withdrawn_transfers) return false;
  }
  --unconfirmed_transfers_;
  return true;
}

uint64_t Agreement::CountAgreed() const {
  const MutexLock lock(mutex_);
  return agreed_below_[0] + agreed_below_[1];
}

bool Agreement::HasUnconfirmed() const {
  const MutexLock lock(mutex_);
  return !unconfirmed_collectives_.empty() || unconfirmed_transfers_ > 0;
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
