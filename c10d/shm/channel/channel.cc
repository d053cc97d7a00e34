#include "tandem/c10d/shm/channel/channel.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "absl/container/inlined_vector.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {
namespace {

// Returns the size of a pair buffer in a group of `ranks` ranks. In a large
// group they shrink, so that the channel's memory stays linear in the number of
// ranks, and the buffers that a rank fills in one step stay in its cache.
size_t PairBufferBytes(int ranks) {
  constexpr size_t kBytesForAllPeers = size_t{512} << 10;
  return std::clamp(std::bit_floor(kBytesForAllPeers / ranks), kCacheLine,
                    Channel::kMaxBufferBytes);
}

size_t SlotBytes(int ranks) {
  return RoundUp(Channel::kMaxBufferBytes + ranks * PairBufferBytes(ranks),
                 PageSize());
}

}  // namespace

size_t Channel::MemoryBytes(int ranks) {
  return SlotsOffset(ranks) + ranks * kPipelineDepth * SlotBytes(ranks);
}

size_t Channel::BarrierOffset(int ranks) {
  return sizeof(Header) + ranks * sizeof(RankState);
}

size_t Channel::SlotsOffset(int ranks) {
  return RoundUp(BarrierOffset(ranks) + StepBarrier::MemoryBytes(ranks),
                 PageSize());
}

Channel::Channel(std::byte* memory, int rank, int ranks)
    : rank_(rank),
      ranks_(ranks),
      pair_buffer_bytes_(PairBufferBytes(ranks)),
      slot_bytes_(SlotBytes(ranks)),
      header_(reinterpret_cast<Header*>(memory)),
      rank_states_(reinterpret_cast<RankState*>(memory + sizeof(Header))),
      barrier_(memory + BarrierOffset(ranks), rank, ranks),
      slots_(memory + SlotsOffset(ranks)) {}

absl::StatusOr<SendPlan> Channel::AgreeWithEachRank() const {
  absl::InlinedVector<Signature, 16> signatures(ranks_);
  SendPlan plan;
  for (int rank = 0; rank < ranks_; ++rank) {
    const StepMessage& posted = message(rank, next_step_ - 1);
    signatures[rank] = posted.signature;
    plan.Merge(posted.plan);
  }
  TANDEM_RETURN_IF_ERROR(CheckAgreement(signatures));
  return plan;
}

void Channel::ReportFailure(const absl::Status& cause) {
  // Write the text before the flag, so that a rank killed in between leaves no
  // partial report. NULs become spaces, since a NUL ends the text.
  auto& text = rank_states_[rank_].failure_text;
  std::ranges::replace_copy(EncodeStatus(cause, text.size()), text.data(), '\0',
                            ' ');
  int none = 0;
  header_->failed_rank_plus_one.compare_exchange_strong(none, rank_ + 1);
  event_count().NotifyAll();
}

absl::Status Channel::failure() const {
  const int rank = header_->failed_rank_plus_one.load() - 1;
  if (rank == -1) return absl::OkStatus();
  absl::Status cause;
  if (rank >= 0 && rank < ranks_) {
    const auto& text = rank_states_[rank].failure_text;
    cause = DecodeStatus({text.data(), strnlen(text.data(), text.size())});
  }
  return cause.ok() ? DataLoss("the group's shared memory was overwritten")
                    : cause;
}

void Channel::MarkClosed() {
  rank_states_[rank_].closed.store(true);
  event_count().NotifyAll();
}

}  // namespace tandem::c10d::shm
