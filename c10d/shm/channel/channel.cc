#include "tandem/c10d/shm/channel/channel.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/container/inlined_vector.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::c10d::shm {
namespace {

// Returns the size of each slot in a group of `ranks` ranks.
//
// In one step of an allreduce, each rank reduces one share of a slot. A share
// should fit in the first-level cache, and yet be long enough to hide the
// step's latency. Beyond kMaxShares ranks the shares shrink instead, so that
// the channel's memory stays linear in the number of ranks.
size_t SlotBytes(int ranks) {
  constexpr size_t kShareBytes = size_t{32} << 10;
  constexpr int kMaxShares = 16;
  // An in-place allreduce stages up to a page at each end of its tensor, so a
  // slot has at least two pages.
  return std::max(kShareBytes * std::min(ranks, kMaxShares), 2 * PageSize());
}

}  // namespace

size_t Channel::MemoryBytes(int ranks) {
  return SlotsOffset(ranks) + ranks * kPipelineDepth * SlotBytes(ranks);
}

size_t Channel::SlotsOffset(int ranks) {
  return RoundUp(sizeof(Header) + ranks * sizeof(RankState), PageSize());
}

Channel::Channel(std::byte* memory, int rank, int ranks)
    : rank_(rank),
      ranks_(ranks),
      slot_bytes_(SlotBytes(ranks)),
      header_(reinterpret_cast<Header*>(memory)),
      rank_states_(reinterpret_cast<RankState*>(memory + sizeof(Header))),
      slots_(memory + SlotsOffset(ranks)) {}

absl::Status Channel::CheckAllSignatures() const {
  absl::InlinedVector<Signature, 16> signatures(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    signatures[rank] = message(rank, next_step_ - 1).signature;
  }
  return CheckAgreement(signatures);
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
