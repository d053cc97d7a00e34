#include "tandem/c10d/matching/message_matcher.h"

#include <algorithm>
#include <new>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

template <typename T>

// Returns the bytes in which `value` is stored.
Bytes BytesOf(T& value) {
  return {reinterpret_cast<std::byte*>(&value), sizeof(value)};
}

bool AcceptsSender(const Transfer& receive, int sender) {
  return receive.peer == sender || receive.peer == kAnyRank;
}

}  // namespace

void MessageMatcher::Begin(Operation& operation) {
  for (Transfer& transfer : operation.transfers) {
    if (transfer.sends) {
      peers_[transfer.peer].sends.push_back(&transfer);
      continue;
    }
    unmatched_receives_.push_back(&transfer);
    ++UnmatchedCountFor(transfer.peer);
    unexpected_may_match_ = true;
  }
}

absl::StatusOr<Progress> MessageMatcher::Advance(Operation& operation) {
  const auto is_done = [&] {
    return std::ranges::all_of(operation.transfers, &Transfer::done);
  };
  bool moved = false;
  if (!is_done()) {
    TANDEM_ASSIGN_OR_RETURN(moved, AdvanceAllLinks());
    if (!is_done()) return moved ? Progress::kMoved : Progress::kStalled;
  }
  unreported_ -= operation.transfers.size();
  return Progress::kDone;
}

absl::StatusOr<bool> MessageMatcher::AdvanceAllLinks() {
  const size_t unreported = unreported_;
  if (!unexpected_.empty()) TANDEM_RETURN_IF_ERROR(DeliverUnexpected());
  bool moved = unreported_ != unreported;
  const auto ranks = static_cast<int>(peers_.size());
  if (unmatched_from_any_ > 0) first_rank_ = (first_rank_ + 1) % ranks;
  for (int i = 0; i < ranks; ++i) {
    const int rank =
        first_rank_ + i < ranks ? first_rank_ + i : first_rank_ + i - ranks;
    const Peer& peer = peers_[rank];
    if (!peer.sends.empty()) moved |= Write(rank);
    if (rank != rank_ && (peer.unmatched_receives + unmatched_from_any_ > 0 ||
                          peer.receive != nullptr)) {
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
    if (!links_.HasEnded(rank, /*sends=*/false)) {
      all_have_ended = false;
    } else if (peer.receive != nullptr || peer.unmatched_receives > 0) {
      return rank;
    } else {
      ended_peer = rank;
    }
  }
  return all_have_ended && !unmatched_receives_.empty() ? ended_peer
                                                        : std::nullopt;
}

bool MessageMatcher::Write(int rank) {
  Peer& peer = peers_[rank];
  Transfer& send = *peer.sends.front();
  auto& [header, header_bytes, payload_bytes] = peer.outgoing;
  const size_t before = header_bytes + payload_bytes;
  if (header.dtype_code == kNoHeader) {
    header = {send.bytes.size(), send.tag, static_cast<uint32_t>(send.dtype)};
  }
  if (header_bytes < sizeof(header)) {
    header_bytes += links_.Write(rank, BytesOf(header).subspan(header_bytes));
    if (header_bytes < sizeof(header)) return header_bytes != before;
  }
  if (!send.bytes.empty()) {
    payload_bytes += links_.Write(rank, send.bytes.subspan(payload_bytes));
  }
  if (payload_bytes < send.bytes.size()) {
    return header_bytes + payload_bytes != before;
  }
  MarkDone(send);
  peer.sends.pop_front();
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
  if (peer.receive == nullptr && peer.unexpected_payload == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(peer.receive, TakeMatchingReceive(rank, header));
  }
  if (peer.receive == nullptr && peer.unexpected_payload == nullptr) {
    if (header.bytes <= kMaxUnexpectedBytes - unexpected_bytes_) {
      peer.unexpected_payload.reset(new (std::nothrow) std::byte[header.bytes]);
    }
    if (peer.unexpected_payload == nullptr) return header_bytes != before;
    unexpected_bytes_ += header.bytes;
  }

  const Bytes target = peer.receive != nullptr
                           ? peer.receive->bytes
                           : Bytes(peer.unexpected_payload.get(), header.bytes);
  if (!target.empty()) {
    payload_bytes += links_.Read(rank, target.subspan(payload_bytes));
  }
  if (payload_bytes < target.size()) {
    return header_bytes + payload_bytes != before;
  }
  if (peer.receive != nullptr) {
    MarkDone(*std::exchange(peer.receive, nullptr));
  } else {
    // A matching receive may have been begun while the payload was being read.
    unexpected_.push_back({rank, header, std::move(peer.unexpected_payload)});
    unexpected_may_match_ = true;
    TANDEM_RETURN_IF_ERROR(DeliverUnexpected());
  }
  peer.incoming = {};
  return true;
}

absl::StatusOr<Transfer*> MessageMatcher::TakeMatchingReceive(
    int sender, const MessageHeader& header) {
  const auto match =
      std::ranges::find_if(unmatched_receives_, [&](const Transfer* receive) {
        return receive->tag == header.tag && AcceptsSender(*receive, sender);
      });
  if (match == unmatched_receives_.end()) return nullptr;
  Transfer* const receive = *match;
  TANDEM_RETURN_IF_ERROR(Transfer::CheckFit(sender, header.dtype(),
                                            header.bytes, rank_, receive->dtype,
                                            receive->bytes.size()));
  unmatched_receives_.erase(match);
  --UnmatchedCountFor(std::exchange(receive->peer, sender));
  return receive;
}

absl::Status MessageMatcher::DeliverUnexpected() {
  if (!std::exchange(unexpected_may_match_, false)) return absl::OkStatus();
  for (auto message = unexpected_.begin();
       message != unexpected_.end() && !unmatched_receives_.empty();) {
    TANDEM_ASSIGN_OR_RETURN(
        Transfer* const receive,
        TakeMatchingReceive(message->sender, message->header));
    if (receive == nullptr) {
      ++message;
      continue;
    }
    std::copy_n(message->bytes.get(), receive->bytes.size(),
                receive->bytes.begin());
    MarkDone(*receive);
    unexpected_bytes_ -= receive->bytes.size();
    message = unexpected_.erase(message);
  }
  return absl::OkStatus();
}

}  // namespace tandem::c10d
