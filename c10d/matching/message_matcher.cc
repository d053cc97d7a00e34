#include "tandem/c10d/matching/message_matcher.h"

#include <algorithm>
#include <new>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

template <typename T>
Bytes BytesOf(T& value) {
  return {reinterpret_cast<std::byte*>(&value), sizeof(value)};
}

bool IsFrom(const Transfer& receive, int sender) {
  return receive.peer == sender || receive.peer == kAnyRank;
}

}  // namespace

void MessageMatcher::Begin(Operation& operation) {
  for (Transfer& transfer : operation.transfers) {
    if (transfer.sends) {
      peers_[transfer.peer].sends.push_back(&transfer);
      continue;
    }
    receives_.push_back(&transfer);
    ++AwaitedFrom(transfer.peer);
    parcels_may_fit_ = true;
  }
}

absl::StatusOr<Progress> MessageMatcher::Advance(Operation& operation) {
  const auto is_done = [&] {
    return std::ranges::all_of(operation.transfers, &Transfer::done);
  };
  bool moved = false;
  if (!is_done()) {
    TANDEM_ASSIGN_OR_RETURN(moved, MoveAll());
    if (!is_done()) return moved ? Progress::kMoved : Progress::kStalled;
  }
  unreported_ -= operation.transfers.size();
  return Progress::kDone;
}

absl::StatusOr<bool> MessageMatcher::MoveAll() {
  const size_t unreported = unreported_;
  if (!parcels_.empty()) TANDEM_RETURN_IF_ERROR(DeliverParcels());
  bool moved = unreported_ != unreported;
  const auto ranks = static_cast<int>(peers_.size());
  if (awaited_from_any_ > 0) turn_ = (turn_ + 1) % ranks;
  for (int i = 0; i < ranks; ++i) {
    const int rank = turn_ + i < ranks ? turn_ + i : turn_ + i - ranks;
    const Peer& peer = peers_[rank];
    if (!peer.sends.empty()) moved |= Write(rank);
    if (rank != rank_ &&
        (peer.awaited + awaited_from_any_ > 0 || peer.receive != nullptr)) {
      TANDEM_ASSIGN_OR_RETURN(const bool read, Read(rank));
      moved |= read;
    }
  }
  return moved;
}

std::optional<int> MessageMatcher::FindLostPeer() const {
  std::optional<int> silent;
  bool all_are_silent = true;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    const Peer& peer = peers_[rank];
    if (!peer.sends.empty() && links_.HasEnded(rank, /*sends=*/true)) {
      return rank;
    }
    if (!links_.HasEnded(rank, /*sends=*/false)) {
      all_are_silent = false;
    } else if (peer.receive != nullptr || peer.awaited > 0) {
      return rank;
    } else {
      silent = rank;
    }
  }
  return all_are_silent && !receives_.empty() ? silent : std::nullopt;
}

bool MessageMatcher::Write(int rank) {
  Peer& peer = peers_[rank];
  Transfer& send = *peer.sends.front();
  auto& [envelope, envelope_bytes, payload_bytes] = peer.outgoing;
  const size_t before = envelope_bytes + payload_bytes;
  if (envelope.dtype_code == kNoEnvelope) {
    envelope = {send.bytes.size(), send.tag, static_cast<uint32_t>(send.dtype)};
  }
  if (envelope_bytes < sizeof(envelope)) {
    envelope_bytes +=
        links_.Write(rank, BytesOf(envelope).subspan(envelope_bytes));
    if (envelope_bytes < sizeof(envelope)) return envelope_bytes != before;
  }
  if (!send.bytes.empty()) {
    payload_bytes += links_.Write(rank, send.bytes.subspan(payload_bytes));
  }
  if (payload_bytes < send.bytes.size()) {
    return envelope_bytes + payload_bytes != before;
  }
  MarkDone(send);
  peer.sends.pop_front();
  peer.outgoing = {};
  return true;
}

absl::StatusOr<bool> MessageMatcher::Read(int rank) {
  Peer& peer = peers_[rank];
  auto& [envelope, envelope_bytes, payload_bytes] = peer.incoming;
  const size_t before = envelope_bytes + payload_bytes;
  if (envelope_bytes < sizeof(envelope)) {
    envelope_bytes +=
        links_.Read(rank, BytesOf(envelope).subspan(envelope_bytes));
    if (envelope_bytes < sizeof(envelope)) return envelope_bytes != before;
    if (!IsValid(envelope.dtype())) {
      return DataLoss("rank %d sent a damaged message", rank);
    }
  }
  if (peer.receive == nullptr && peer.aside == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(peer.receive, Claim(rank, envelope));
  }
  if (peer.receive == nullptr && peer.aside == nullptr) {
    if (envelope.bytes <= kMaxBytesSetAside - bytes_set_aside_) {
      peer.aside.reset(new (std::nothrow) std::byte[envelope.bytes]);
    }
    if (peer.aside == nullptr) return envelope_bytes != before;
    bytes_set_aside_ += envelope.bytes;
  }

  const Bytes target = peer.receive != nullptr
                           ? peer.receive->bytes
                           : Bytes(peer.aside.get(), envelope.bytes);
  if (!target.empty()) {
    payload_bytes += links_.Read(rank, target.subspan(payload_bytes));
  }
  if (payload_bytes < target.size()) {
    return envelope_bytes + payload_bytes != before;
  }
  if (peer.receive != nullptr) {
    MarkDone(*std::exchange(peer.receive, nullptr));
  } else {
    parcels_.push_back({rank, envelope, std::move(peer.aside)});
    parcels_may_fit_ = true;
    TANDEM_RETURN_IF_ERROR(DeliverParcels());
  }
  peer.incoming = {};
  return true;
}

// Takes the oldest receive that is for this message, if there is one.
absl::StatusOr<Transfer*> MessageMatcher::Claim(int sender,
                                                const Envelope& envelope) {
  const auto match =
      std::ranges::find_if(receives_, [&](const Transfer* receive) {
        return receive->tag == envelope.tag && IsFrom(*receive, sender);
      });
  if (match == receives_.end()) return nullptr;
  Transfer* const receive = *match;
  TANDEM_RETURN_IF_ERROR(
      Transfer::CheckFit(sender, envelope.dtype(), envelope.bytes, rank_,
                         receive->dtype, receive->bytes.size()));
  receives_.erase(match);
  --AwaitedFrom(std::exchange(receive->peer, sender));
  return receive;
}

absl::Status MessageMatcher::DeliverParcels() {
  if (!std::exchange(parcels_may_fit_, false)) return absl::OkStatus();
  for (auto parcel = parcels_.begin();
       parcel != parcels_.end() && !receives_.empty();) {
    TANDEM_ASSIGN_OR_RETURN(Transfer* const receive,
                            Claim(parcel->sender, parcel->envelope));
    if (receive == nullptr) {
      ++parcel;
      continue;
    }
    std::copy_n(parcel->bytes.get(), receive->bytes.size(),
                receive->bytes.begin());
    MarkDone(*receive);
    bytes_set_aside_ -= receive->bytes.size();
    parcel = parcels_.erase(parcel);
  }
  return absl::OkStatus();
}

}  // namespace tandem::c10d
