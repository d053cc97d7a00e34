#include "tandem/c10d/gloo/backend/collectives.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <memory>
#include <utility>

#include "tandem/core/kernels/reduce.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d::gloo {
namespace {

using Slot = Transport::Slot;

bool IsSmall(Bytes bytes) {
  return bytes.size() <= Collectives::kMaxSmallBytes;
}

void Copy(const std::byte* from, Bytes to) {
  if (from != to.data()) std::copy_n(from, to.size(), to.begin());
}

// Inputs arrive a segment at a time, which bounds the memory for them and lets
// one be reduced while the next is on its way.
size_t SegmentBytes(size_t ranks) {
  return std::bit_floor(
      std::clamp((size_t{4} << 20) / ranks, size_t{64} << 10, size_t{1} << 20));
}

}  // namespace

Collectives::Collectives(Transport& transport, int rank, int ranks)
    : transport_(transport),
      rank_(rank),
      peers_(ranks),
      signatures_(ranks),
      operands_(ranks) {
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank_) AwaitHeaderFrom(peer);
  }
}

absl::Status Collectives::Agree(const Operation& operation, bool flag) {
  has_agreed_.store(false);
  const int ranks = operation.ranks;
  // Starting after this rank spreads the first messages over all.
  for (int i = 1; i < ranks; ++i) {
    const int rank = (rank_ + i) % ranks;
    Header& header = peers_[rank].outgoing;
    const Bytes bytes = operation.To(rank);
    const size_t along = IsSmall(bytes) ? bytes.size() : 0;
    header.signature = operation.signature;
    header.bytes = bytes.size();
    header.flag = flag ? 1 : 0;
    Copy(bytes.data(), {header.payload.data(), along});
    peers_[rank].sending =
        transport_.Send(rank, Slot::kHeader,
                        {reinterpret_cast<std::byte*>(&header),
                         offsetof(Header, payload) + along});
  }
  signatures_[rank_] = operation.signature;
  any_flag_set_ = flag;
  for (int rank = 0; rank < ranks; ++rank) {
    if (rank == rank_) continue;
    TANDEM_RETURN_IF_ERROR(Await(peers_[rank].receiving, rank));
    TANDEM_RETURN_IF_ERROR(Await(peers_[rank].sending, rank));
    signatures_[rank] = peers_[rank].incoming.signature;
    any_flag_set_ |= peers_[rank].incoming.flag != 0;
  }
  TANDEM_RETURN_IF_ERROR(CheckAgreement(signatures_));
  has_agreed_.store(true);

  for (int rank = 0; rank < ranks; ++rank) {
    const Header& header = peers_[rank].incoming;
    const Bytes target = operation.From(rank);
    if (rank != rank_ && header.bytes != target.size()) {
      return DataLoss("rank %d sends %d bytes, not %d", rank, header.bytes,
                      target.size());
    }
    const std::byte* source =
        rank == rank_ ? operation.To(rank).data() : header.payload.data();
    operands_[rank] = source;
    if (!Reduces(operation.kind()) && IsSmall(target)) Copy(source, target);
  }
  if (Reduces(operation.kind()) && IsSmall(operation.output)) {
    Reduce(operation, operation.output);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (rank != rank_) AwaitHeaderFrom(rank);
  }
  return absl::OkStatus();
}

absl::Status Collectives::Complete(const Operation& operation,
                                   absl::Span<const int> ranks) {
  const OpKind kind = operation.kind();
  const bool has_one_tensor =
      kind == OpKind::kAllReduce ||
      (ranks.size() > 2 &&
       (kind == OpKind::kBroadcast || kind == OpKind::kReduce));
  if (has_one_tensor && !IsSmall(operation.tensor())) {
    return RunInShares(operation, ranks);
  }
  const Remainder large = {.min_bytes = kMaxSmallBytes + 1};
  return Reduces(kind) ? Combine(operation, ranks, large)
                       : Move(operation, ranks, large);
}

void Collectives::AwaitHeaderFrom(int rank) {
  Peer& peer = peers_[rank];
  peer.receiving = transport_.Receive(
      rank, Slot::kHeader,
      {reinterpret_cast<std::byte*>(&peer.incoming), sizeof(Header)});
}

absl::Status Collectives::Await(Transport::Ticket ticket, int peer) {
  awaited_peer_.store(peer);
  return transport_.Await(ticket) ? absl::OkStatus()
                                  : absl::UnavailableError("");
}

absl::Status Collectives::Move(const Operation& operation,
                               absl::Span<const int> ranks,
                               Remainder remainder) {
  const bool receives = operation.rank != remainder.skipped_receiver;
  std::vector<std::pair<Transport::Ticket, int>> tickets;
  for (int i = 1; i < operation.ranks; ++i) {
    const int peer = (operation.rank + i) % operation.ranks;
    if (const Bytes from = remainder.Of(operation.From(peer));
        receives && !from.empty()) {
      tickets.emplace_back(
          transport_.Receive(ranks[peer], Slot::kPayload, from), ranks[peer]);
    }
    if (const Bytes to = remainder.Of(operation.To(peer));
        peer != remainder.skipped_receiver && !to.empty()) {
      tickets.emplace_back(transport_.Send(ranks[peer], Slot::kPayload, to),
                           ranks[peer]);
    }
  }
  if (const Bytes own = remainder.Of(operation.To(operation.rank));
      receives && !own.empty()) {
    Copy(own.data(), operation.From(operation.rank));
  }
  for (const auto& [ticket, peer] : tickets) {
    TANDEM_RETURN_IF_ERROR(Await(ticket, peer));
  }
  return absl::OkStatus();
}

absl::Status Collectives::Combine(const Operation& operation,
                                  absl::Span<const int> ranks,
                                  Remainder remainder,
                                  const Operation* collect) {
  const size_t segment = SegmentBytes(ranks.size());
  const Bytes output = remainder.Of(operation.output);
  if (!output.empty()) {
    segments_.resize(std::max(segments_.size(), 2 * ranks.size() * segment));
  }
  const auto segment_buffer = [&](int peer, size_t offset) {
    return &segments_[(offset / segment % 2 * ranks.size() + peer) * segment];
  };
  std::deque<Transport::Ticket> receives;
  const auto expect = [&](size_t offset) {
    for (int peer = 0; peer < operation.ranks && offset < output.size();
         ++peer) {
      if (peer == operation.rank) continue;
      receives.push_back(
          transport_.Receive(ranks[peer], Slot::kPayload,
                             {segment_buffer(peer, offset),
                              output.subspan(offset, segment).size()}));
    }
  };
  expect(0);
  expect(segment);

  std::vector<std::pair<Transport::Ticket, int>> tickets;
  for (int i = 1; i < operation.ranks; ++i) {
    const int peer = (operation.rank + i) % operation.ranks;
    const Bytes input = remainder.Of(operation.To(peer));
    for (size_t offset = 0; offset < input.size(); offset += segment) {
      tickets.emplace_back(transport_.Send(ranks[peer], Slot::kPayload,
                                           input.subspan(offset, segment)),
                           ranks[peer]);
      if (collect == nullptr || collect->From(peer).empty()) continue;
      // It may land on that input, which by then has left in full.
      const Bytes result = collect->From(peer).subspan(offset, segment);
      tickets.emplace_back(
          transport_.Receive(ranks[peer], Slot::kResult, result), ranks[peer]);
    }
  }

  for (size_t offset = 0; offset < output.size(); offset += segment) {
    for (int peer = 0; peer < operation.ranks; ++peer) {
      if (peer == operation.rank) {
        operands_[peer] = operation.To(peer).data() + offset;
        continue;
      }
      operands_[peer] = segment_buffer(peer, offset);
      TANDEM_RETURN_IF_ERROR(Await(receives.front(), ranks[peer]));
      receives.pop_front();
    }
    const Bytes result = output.subspan(offset, segment);
    Reduce(operation, result);
    expect(offset + 2 * segment);
    for (int i = 1; collect != nullptr && i < operation.ranks; ++i) {
      const int peer = (operation.rank + i) % operation.ranks;
      if (collect->To(peer).empty()) continue;
      tickets.emplace_back(transport_.Send(ranks[peer], Slot::kResult, result),
                           ranks[peer]);
    }
  }
  for (const auto& [ticket, peer] : tickets) {
    TANDEM_RETURN_IF_ERROR(Await(ticket, peer));
  }
  return absl::OkStatus();
}

// Each rank takes charge of a share of the tensor, so that none sends or
// receives it more than twice over, however many ranks there are.
absl::Status Collectives::RunInShares(const Operation& operation,
                                      absl::Span<const int> ranks) {
  constexpr size_t kCacheLine = 64;
  const Bytes tensor = operation.tensor();
  const size_t share =
      RoundUp((tensor.size() + ranks.size() - 1) / ranks.size(), kCacheLine);
  std::vector<size_t> ends(ranks.size());
  for (size_t i = 0; i < ends.size(); ++i) {
    ends[i] = std::min((i + 1) * share, tensor.size());
  }
  Bytes own =
      tensor.subspan(std::min(operation.rank * share, tensor.size()), share);

  const OpKind kind = operation.kind();
  const int root = operation.signature.root;
  const bool is_root = operation.rank == root;
  if (kind == OpKind::kReduce && !is_root) {
    // The input must not change. After a failure Gloo may still be sending from
    // here, so the memory has to outlast this call.
    if (share_.size() < own.size()) {
      TANDEM_ASSIGN_OR_RETURN(share_, Allocator().Allocate(own.size()));
    }
    own = {static_cast<std::byte*>(share_.data()), own.size()};
  }
  const auto phase = [&](OpKind phase_kind) {
    Operation part = {operation.signature, operation.rank, operation.ranks};
    part.signature.kind = phase_kind;
    return part;
  };

  Operation divide =
      phase(Reduces(kind) ? OpKind::kReduceScatter : OpKind::kScatter);
  divide.input = operation.input;
  divide.input_ends = ends;
  divide.output = own;
  Operation collect =
      phase(kind == OpKind::kReduce ? OpKind::kGather : OpKind::kAllGather);
  collect.input = own;
  collect.output = operation.output;
  collect.output_ends = std::move(ends);

  if (Reduces(kind)) return Combine(divide, ranks, {}, &collect);
  TANDEM_RETURN_IF_ERROR(Move(divide, ranks, {}));
  return Move(collect, ranks, {.skipped_receiver = root});
}

void Collectives::Reduce(const Operation& operation, Bytes result) {
  if (result.empty()) return;
  const Signature& signature = operation.signature;
  kernels::Reduce(signature.dtype(), signature.op(),
                  absl::MakeSpan(operands_).first(operation.ranks),
                  {result.data()}, result.size() / SizeOf(signature.dtype()));
}

}  // namespace tandem::c10d::gloo
