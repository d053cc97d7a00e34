#include "tandem/c10d/mailroom.h"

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

void Mailroom::Begin(Operation& operation) {
  for (Transfer& transfer : operation.transfers) {
    (transfer.sends ? peers_[transfer.peer].sends : receives_)
        .push_back(&transfer);
    parcels_may_fit_ |= !transfer.sends;
  }
}

absl::StatusOr<Progress> Mailroom::Advance(Operation& operation) {
  bool moved = false;
  const size_t parcels = parcels_.size();
  if (parcels > 0) TANDEM_RETURN_IF_ERROR(DeliverParcels());
  moved |= parcels_.size() != parcels;
  for (const Transfer& transfer : operation.transfers) {
    if (transfer.done) continue;
    if (transfer.sends) {
      moved |= Write(transfer.peer);
    } else if (transfer.peer != kAnyRank) {
      TANDEM_ASSIGN_OR_RETURN(const bool read, Read(transfer.peer));
      moved |= read;
    }
    for (size_t i = 0; i < peers_.size() && transfer.peer == kAnyRank; ++i) {
      const auto rank = static_cast<int>(turn_++ % peers_.size());
      TANDEM_ASSIGN_OR_RETURN(const bool read,
                              rank == rank_ ? false : Read(rank));
      moved |= read;
    }
  }
  if (std::ranges::all_of(operation.transfers, &Transfer::done)) {
    return Progress::kDone;
  }
  return moved ? Progress::kMoved : Progress::kStalled;
}

std::optional<int> Mailroom::FindLostPeer() const {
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
    } else if (peer.receive != nullptr ||
               std::ranges::find(receives_, rank, &Transfer::peer) !=
                   receives_.end()) {
      return rank;
    } else {
      silent = rank;
    }
  }
  return all_are_silent && !receives_.empty() ? silent : std::nullopt;
}

bool Mailroom::Write(int rank) {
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
  send.done = true;
  peer.sends.pop_front();
  peer.outgoing = {};
  return true;
}

absl::StatusOr<bool> Mailroom::Read(int rank) {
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
    std::exchange(peer.receive, nullptr)->done = true;
  } else {
    parcels_.push_back({rank, envelope, std::move(peer.aside)});
    parcels_may_fit_ = true;
    TANDEM_RETURN_IF_ERROR(DeliverParcels());
  }
  peer.incoming = {};
  return true;
}

// Takes the oldest receive that is for this message, if there is one.
absl::StatusOr<Transfer*> Mailroom::Claim(int sender,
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
  receive->peer = sender;
  return receive;
}

absl::Status Mailroom::DeliverParcels() {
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
    receive->done = true;
    bytes_set_aside_ -= receive->bytes.size();
    parcel = parcels_.erase(parcel);
  }
  return absl::OkStatus();
}

}  // namespace tandem::c10d
