#include "tandem/c10d/nccl/ordering/agreement.h"

#include <algorithm>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d::nccl {

std::shared_ptr<Agreement> Agreement::Create(net::FailureDetector& detector,
                                             int rank) {
  const auto ranks = static_cast<int>(detector.members().size());
  std::shared_ptr<Agreement> agreement(
      new Agreement(detector, algorithms::Topology::Flat(ranks), rank));
  detector.SetNoteHandler([weak = std::weak_ptr(agreement)] {
    if (const std::shared_ptr<Agreement> self = weak.lock()) {
      const MutexLock lock(self->mutex_);
      self->TakeNotes();
    }
  });
  return agreement;
}

Agreement::Agreement(net::FailureDetector& detector,
                     const algorithms::Topology& topology, int rank)
    : detector_(detector),
      rank_(rank),
      neighbours_(topology.NeighboursOf(rank)),
      is_all_pairs_(topology.levels() == 1),
      collectives_(topology, rank,
                   [this](int peer, const Note& note) { Send(peer, note); }),
      close_barrier_(topology, rank, [this](int peer, Note note) {
        note.is_for_close = 1;
        Send(peer, note);
      }) {}

void Agreement::Announce(Operation& operation) {
  const MutexLock lock(mutex_);
  if (has_failed_) return;
  pending_.push_back(&operation);
  if (pending_.size() == 1) QueueOwnTransfers();
  if (IsCollective(operation.kind())) {
    unconfirmed_collectives_.insert(operation.signature.sequence);
    collectives_.Begin(operation.signature);
    detector_.SetLastCollective(operation.signature);
    return;
  }
  ++unconfirmed_transfers_;
  for (const Transfer& transfer : operation.transfers) {
    Send(transfer.peer,
         {.signature = {.count = transfer.bytes.size(),
                        .kind = transfer.sends ? OpKind::kSend : OpKind::kRecv,
                        .dtype_code = static_cast<uint8_t>(transfer.dtype)},
          .topic = Note::Topic::kTransfer});
  }
}

absl::Status Agreement::Compare() {
  const MutexLock lock(mutex_);
  return CompareLocked();
}

absl::Status Agreement::CompareAndCheckForClosedPeers() {
  const MutexLock lock(mutex_);
  // Find the awaited peers that have closed before comparing. Everything that
  // such a peer announced has already arrived, so if it is still awaited
  // afterwards, it closed without issuing its side.
  std::vector<int> closed = AwaitedPeers();
  std::erase_if(closed, [&](int rank) { return !detector_.HasClosed(rank); });
  TANDEM_RETURN_IF_ERROR(CompareLocked());
  for (const int rank : AwaitedPeers()) {
    if (std::ranges::count(closed, rank) > 0) {
      return detector_.ExplainLeaving(rank);
    }
  }
  if (pending_.empty() || !first_close_) return absl::OkStatus();
  const Signature& oldest = pending_.front()->signature;
  return IsCollective(oldest.kind) &&
                 oldest.sequence >= first_close_->signature.sequence
             ? detector_.members()[first_close_->rank].ClosedTooSoon()
             : absl::OkStatus();
}

absl::Status Agreement::BlameStragglers(const Operation* operation) {
  // The search runs on a copy and without the lock, which the connector's
  // thread needs if it is to go on and read the answers.
  Operation late;
  std::optional<Signature> last_seen;
  {
    const MutexLock lock(mutex_);
    if (operation == nullptr && !pending_.empty()) operation = pending_.front();
    // With nothing pending no rank is behind, but one may have stopped.
    if (operation != nullptr) late = *operation;
    last_seen = last_agreed_;
  }
  return detector_.BlameStragglers(late, last_seen);
}

void Agreement::Fail(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  if (std::exchange(has_failed_, true)) return;
  pending_.clear();
  if (is_all_pairs_) {
    const Note withdrawal = {
        .signature = {.sequence = unconfirmed_collectives_.empty()
                                      ? UINT64_MAX
                                      : *unconfirmed_collectives_.begin(),
                      .count = unconfirmed_transfers_},
        .topic = Note::Topic::kWithdrawal};
    for (const int peer : neighbours_) Send(peer, withdrawal);
  }
  detector_.ReportFailure(cause);
}

void Agreement::Close() {
  const MutexLock lock(mutex_);
  // After a failure the peers need no more than the failure.
  if (!has_failed_) {
    LearnOfClose({.signature = {.sequence = agreed_below_[1]},
                  .rank = rank_,
                  .topic = Note::Topic::kFirstClose});
    close_barrier_.Begin({});
  }
  detector_.ReportClose();
}

absl::Status Agreement::ExplainFirstClose() const {
  const MutexLock lock(mutex_);
  return first_close_ && first_close_->rank != rank_
             ? detector_.members()[first_close_->rank].ClosedTooSoon()
             : absl::OkStatus();
}

bool Agreement::HaveAllClosed() {
  const MutexLock lock(mutex_);
  TakeNotes();
  return close_barrier_.agreed() > 0;
}

void Agreement::Send(int peer, const Note& note) const {
  detector_.SendNote(peer, note.bytes());
}

void Agreement::TakeNotes() {
  absl::Status error;
  for (const auto& [sender, bytes] : detector_.TakeNotes()) {
    const std::optional<Note> note = Note::Parse(bytes);
    if (note && Handle(sender, *note)) continue;
    error.Update(Blame(DataLoss("%s sent a damaged note",
                                detector_.members()[sender].Describe()),
                       {sender}));
  }
  if (!is_all_pairs_) error.Update(collectives_.disagreement());
  if (error.ok() || !reported_error_.ok()) return;
  reported_error_ = error;
  detector_.ReportFailure(error);
}

bool Agreement::Handle(int sender, const Note& note) {
  const Signature& signature = note.signature;
  switch (note.topic) {
    case Note::Topic::kSummary:
    case Note::Topic::kResult:
    case Note::Topic::kSignature:
      return (note.is_for_close != 0 ? close_barrier_ : collectives_)
          .Receive(sender, note);
    case Note::Topic::kTransfer: {
      Peer& peer = peers_[sender];
      (signature.kind == OpKind::kSend ? peer.sends : peer.receives)
          .push_back(signature);
      return true;
    }
    case Note::Topic::kWithdrawal:
      if (!is_all_pairs_) return false;
      first_withdrawn_ =
          std::min(first_withdrawn_.value_or(UINT64_MAX), signature.sequence);
      peers_[sender].has_withdrawn_transfers = signature.count != 0;
      return true;
    case Note::Topic::kFirstClose:
      if (note.rank >= std::ssize(detector_.members())) return false;
      LearnOfClose(note);
      return true;
  }
  return false;
}

void Agreement::LearnOfClose(const Note& note) {
  if (first_close_) return;
  first_close_ = note;
  for (const int peer : neighbours_) Send(peer, note);
}

absl::Status Agreement::CompareLocked() {
  TakeNotes();
  TANDEM_RETURN_IF_ERROR(reported_error_);
  // An operation on which the ranks disagree stays pending, so that every later
  // call returns the same error.
  while (!pending_.empty()) {
    const Signature& oldest = pending_.front()->signature;
    const bool is_collective = IsCollective(oldest.kind);
    if (is_collective) {
      if (oldest.sequence >= collectives_.agreed()) {
        return collectives_.disagreement();
      }
      last_agreed_ = oldest;
    } else {
      for (auto& [rank, peer] : peers_) {
        TANDEM_RETURN_IF_ERROR(CompareTransfers(peer.own_sends, peer.receives));
        TANDEM_RETURN_IF_ERROR(CompareTransfers(peer.own_receives, peer.sends));
      }
      if (!AwaitedPeers().empty()) break;
    }
    agreed_below_[is_collective ? 1 : 0] = oldest.sequence + 1;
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
  // Look for a failure before taking the notes that came ahead of it.
  const bool has_heard_of_failure = !detector_.reported_failure().ok();
  TakeNotes();
  if (has_heard_of_failure && !first_withdrawn_) return false;
  const uint64_t sequence = operation.signature.sequence;
  if (IsCollective(operation.kind())) {
    if (sequence >= agreed_below_[1] ||
        sequence >= first_withdrawn_.value_or(UINT64_MAX)) {
      return false;
    }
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

std::vector<int> Agreement::AwaitedPeers() const {
  std::vector<int> ranks;
  if (pending_.empty()) return ranks;
  for (const auto& [rank, peer] : peers_) {
    if (!peer.own_sends.empty() || !peer.own_receives.empty()) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

}  // namespace tandem::c10d::nccl
