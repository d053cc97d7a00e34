#include "tandem/c10d/store/server/transit_allowance.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "tandem/core/status.h"

namespace tandem::c10d {

absl::Status TransitAllowance::Charge(Holder& holder, size_t bytes) {
  Release(holder);
  if (bytes <= kUnchargedBytes) return absl::OkStatus();
  const size_t charge = bytes - kUnchargedBytes;
  if (charge > max_bytes_ - charged_bytes_ && !EvictToFit(charge)) {
    return Exceeded();
  }
  holders_.insert(&holder);
  holder.charge_ = charge;
  holder.stalls_at_ = Deadline::After(stall_time_);
  charged_bytes_ += charge;
  return absl::OkStatus();
}

void TransitAllowance::Release(Holder& holder) {
  if (holder.charge_ == 0) return;
  charged_bytes_ -= std::exchange(holder.charge_, 0);
  holders_.erase(&holder);
}

bool TransitAllowance::EvictToFit(size_t charge) {
  struct Candidate {
    bool has_stalled;
    Holder* holder;
  };
  std::vector<Candidate> candidates;
  size_t room = max_bytes_ - charged_bytes_;
  for (Holder* holder : holders_) {
    const bool has_stalled = holder->stalls_at_.Expired();
    if (!has_stalled && holder->charge_ < charge / 2) continue;
    candidates.push_back({has_stalled, holder});
    room += holder->charge_;
  }
  if (charge > room) return false;

  std::ranges::sort(candidates, std::greater(), [](const Candidate& each) {
    return std::pair(each.has_stalled, each.holder->charge_);
  });
  for (size_t i = 0; charge > max_bytes_ - charged_bytes_; ++i) {
    Release(*candidates[i].holder);
    candidates[i].holder->Evict(Exceeded());
  }
  return true;
}

absl::Status TransitAllowance::Exceeded() const {
  return ResourceExhausted(
      "requests and replies on their way exceed the store's limit of %d bytes",
      max_bytes_);
}

}  // namespace tandem::c10d
