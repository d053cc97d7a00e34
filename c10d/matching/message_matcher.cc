#include "tandem/c10d/matching/message_matcher.h"

#include <algorithm>
#include <new>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns the bytes in which `value` is stored.
template <typename T>
Bytes BytesOf(T& value) {
  return {reinterpret_cast<std::byte*>(&value), sizeof(value)};
}

}  // namespace

void MessageMatcher::Begin(Operation& operation) {
  if (operation.transfers.size() != 1) BeginBatch(operation);
  for (Transfer& transfer : operation.transfers) {
    if (transfer.sends) {
      peers_[transfer.peer].sends.push_back({&operation, &transfer});
    } else {
      BeginReceive({&operation, &transfer});
    }
  }
}

inline void MessageMatcher::BeginReceive(PendingTransfer receive) {
  if (!unexpected_.empty() && TryUnexpected(receive)) return;
  unmatched_receives_.Add(receive);
  ++UnmatchedCountFor(receive.transfer->peer);
}

bool MessageMatcher::TryUnexpected(PendingTransfer receive) {
  const std::optional<UnexpectedMessage> message =
      unexpected_.Take(receive.transfer->peer, receive.transfer->tag);
  if (message) begin_status_.Update(Deliver(*message, receive));
  return message.has_value();
}

absl::StatusOr<Progress> MessageMatcher::Advance(Operation& operation) {
  if (!IsDone(operation)) {
    if (!begin_status_.ok()) return begin_status_;
    advancing_ = &operation;
    const absl::StatusOr<bool> moved = AdvanceAllLinks();
    advancing_ = nullptr;
    if (!moved.ok()) return moved.status();
    if (!*moved) return Progress::kStalled;
    if (!IsDone(operation)) return Progress::kMoved;
  }
  --unreported_;
  return Progress::kDone;
}

absl::StatusOr<bool> MessageMatcher::AdvanceAllLinks() {
  bool moved = false;
  const auto ranks = static_cast<int>(peers_.size());
  if (unmatched_from_any_ > 0) first_rank_ = (first_rank_ + 1) % ranks;
  for (int i = 0; i < ranks; ++i) {
    const int rank =
        first_rank_ + i < ranks ? first_rank_ + i : first_rank_ + i - ranks;
    const Peer& peer = peers_[rank];
    if (!peer.sends.empty()) moved |= Write(rank);
    if (rank != rank_ &&
        (peer.unmatched_receives + unmatched_from_any_ > 0 || peer.receive)) {
      TANDEM_ASSIGN_OR_RETURN(const bool read, Read(rank));
      moved |= read;
    }
  }
  return moved;
}

std::optional<int> MessageMatcher::FindLostPeer() const {
  std::optional<int> ended_peer;
  bool all_have_ended = true;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    const Peer& peer = peers_[rank];
    if (!peer.sends.empty() && links_.HasEnded(rank, /*sends=*/true)) {
      return rank;
    }
    const bool is_needed = peer.receive || peer.unmatched_receives > 0;
    // Asking the links costs more than the rest of this loop.
    if (!is_needed && (unmatched_from_any_ == 0 || !all_have_ended)) continue;
    if (!links_.HasEnded(rank, /*sends=*/false)) {
      all_have_ended = false;
    } else if (is_needed) {
      return rank;
    } else {
      ended_peer = rank;
    }
  }
  return all_have_ended && !unmatched_receives_.empty() ? ended_peer
                                                        : std::nullopt;
}

std::vector<int> MessageMatcher::AwaitedPeers() const {
  std::vector<int> ranks;
  bool needs_any = unmatched_from_any_ > 0;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    const Peer& peer = peers_[rank];
    const bool stands_for_any =
        needs_any && !links_.HasEnded(rank, /*sends=*/false);
    if (stands_for_any) needs_any = false;
    if (stands_for_any || !peer.sends.empty() || peer.receive ||
        peer.unmatched_receives > 0) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

bool MessageMatcher::Write(int rank) {
  Peer& peer = peers_[rank];
  const Transfer& send = *peer.sends[peer.finished_sends].transfer;
  auto& [header, header_bytes, payload_bytes] = peer.outgoing;
  const size_t before = header_bytes + payload_bytes;
  if (header.dtype_code == kNoHeader) {
    header = {send.bytes.size(), send.tag, static_cast<uint32_t>(send.dtype)};
  }
  if (header_bytes < sizeof(header)) {
    header_bytes +=
        links_.Write(rank, BytesOf(header).subspan(header_bytes), send.bytes);
    if (header_bytes < sizeof(header)) return header_bytes != before;
  }
  if (!send.bytes.empty()) {
    payload_bytes += links_.Write(rank, send.bytes.subspan(payload_bytes), {});
  }
  if (payload_bytes < send.bytes.size()) {
    return header_bytes + payload_bytes != before;
  }
  MarkDone(peer.sends[peer.finished_sends++]);
  // Removing them once they are half of all takes constant time for each.
  if (2 * peer.finished_sends >= peer.sends.size()) {
    peer.sends.erase(peer.sends.begin(),
                     peer.sends.begin() + static_cast<ptrdiff_t>(std::exchange(
                                              peer.finished_sends, 0)));
  }
  peer.outgoing = {};
  return true;
}

absl::StatusOr<bool> MessageMatcher::Read(int rank) {
  Peer& peer = peers_[rank];
  auto& [header, header_bytes, payload_bytes] = peer.incoming;
  const size_t before = header_bytes + payload_bytes;
  if (header_bytes < sizeof(header)) {
    header_bytes += links_.Read(rank, BytesOf(header).subspan(header_bytes));
    if (header_bytes < sizeof(header)) return header_bytes != before;
    if (!IsValid(header.dtype())) {
      return DataLoss("rank %d sent a damaged message", rank);
    }
  }
  // Choose where the payload goes: a matching receive, or else a buffer. With
  // neither, the payload stays in the link, and the next call tries again.
  if (!peer.receive && peer.unexpected_payload == nullptr) {
    if (const PendingTransfer match = TakeMatchingReceive(rank, header.tag)) {
      TANDEM_RETURN_IF_ERROR(
          Accept(*match.transfer, rank, header.dtype(), header.bytes));
      peer.receive = match;
    }
  }
  if (!peer.receive && peer.unexpected_payload == nullptr) {
    if (header.bytes <=
        std::min(kMaxUnexpectedBytes, memory_bytes_ / 4) - unexpected_bytes_) {
      peer.unexpected_payload.reset(new (std::nothrow) std::byte[header.bytes]);
    }
    if (peer.unexpected_payload == nullptr) return header_bytes != before;
    unexpected_bytes_ += header.bytes;
  }

  const Bytes target = peer.receive
                           ? peer.receive.transfer->bytes
                           : Bytes(peer.unexpected_payload.get(), header.bytes);
  if (!target.empty()) {
    payload_bytes += links_.Read(rank, target.subspan(payload_bytes));
  }
  if (payload_bytes < target.size()) {
    return header_bytes + payload_bytes != before;
  }
  if (peer.receive) {
    MarkDone(std::exchange(peer.receive, {}));
  } else {
    UnexpectedMessage message = {rank, header.tag, header.dtype(), header.bytes,
                                 std::move(peer.unexpected_payload)};
    // A matching receive may have been begun while the payload was being read.
    if (const PendingTransfer match = TakeMatchingReceive(rank, header.tag)) {
      TANDEM_RETURN_IF_ERROR(Deliver(message, match));
    } else {
      unexpected_.Add(std::move(message));
    }
  }
  peer.incoming = {};
  return true;
}

inline PendingTransfer MessageMatcher::TakeMatchingReceive(int sender,
                                                           int tag) {
  const PendingTransfer receive = unmatched_receives_.Take(sender, tag);
  if (receive) --UnmatchedCountFor(receive.transfer->peer);
  return receive;
}

inline absl::Status MessageMatcher::Accept(Transfer& receive, int sender,
                                           DType dtype, size_t bytes) const {
  TANDEM_RETURN_IF_ERROR(Transfer::CheckFit(
      sender, dtype, bytes, rank_, receive.dtype, receive.bytes.size()));
  receive.peer = sender;
  return absl::OkStatus();
}

absl::Status MessageMatcher::Deliver(const UnexpectedMessage& message,
                                     PendingTransfer receive) {
  TANDEM_RETURN_IF_ERROR(
      Accept(*receive.transfer, message.sender, message.dtype, message.bytes));
  std::copy_n(message.payload.get(), message.bytes,
              receive.transfer->bytes.begin());
  unexpected_bytes_ -= message.bytes;
  MarkDone(receive);
  return absl::OkStatus();
}

inline void MessageMatcher::MarkDone(PendingTransfer pending) {
  pending.transfer->done = true;
  const Operation& operation = *pending.operation;
  if (operation.transfers.size() == 1 || CountDone(operation)) {
    OnFinished(operation);
  }
}

inline void MessageMatcher::OnFinished(const Operation& operation) {
  ++unreported_;
  if (finished_ != nullptr && &operation != advancing_) {
    finished_->push_back(&operation);
  }
}

inline bool MessageMatcher::IsDone(const Operation& operation) const {
  return operation.transfers.size() == 1 ? operation.transfers[0].done
                                         : IsBatchDone(operation);
}

void MessageMatcher::BeginBatch(const Operation& batch) {
  if (batch.transfers.empty()) OnFinished(batch);
  if (batch.transfers.size() > kMaxScannedTransfers) {
    transfers_left_[&batch] = batch.transfers.size();
  }
}

bool MessageMatcher::CountDone(const Operation& batch) {
  if (batch.transfers.size() > kMaxScannedTransfers &&
      --transfers_left_[&batch] == 0) {
    transfers_left_.erase(&batch);
  }
  return IsBatchDone(batch);
}

bool MessageMatcher::IsBatchDone(const Operation& batch) const {
  return batch.transfers.size() > kMaxScannedTransfers
             ? !transfers_left_.contains(&batch)
             : std::ranges::all_of(batch.transfers, &Transfer::done);
}

}  // namespace tandem::c10d
