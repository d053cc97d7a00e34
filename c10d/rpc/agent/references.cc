#include "tandem/c10d/rpc/agent/references.h"

#include <algorithm>
#include <utility>

#include "tandem/core/async/user_code.h"

namespace tandem::c10d::rpc::internal {

Hold::~Hold() {
  if (kept.value != nullptr) {
    tandem::internal::RunUserCode([value = std::move(kept.value)] {});
  } else if (const std::shared_ptr<Router> alive = router.lock()) {
    alive->LetGo(*this);
  }
}

std::shared_ptr<Hold> References::Keep(Kept kept,
                                       std::weak_ptr<Router> router) {
  const MutexLock lock(mutex_);
  return std::make_shared<Hold>(std::move(router), rank_, ++last_id_,
                                std::move(kept));
}

void References::LetGo(const Hold& hold) const {
  Send(hold.owner, {Kind::kRelease, hold.id});
}

void References::Send(uint64_t to, Frame frame) const {
  if (Link* const link = network_.link(static_cast<int>(to))) {
    link->Send(std::move(frame));
  }
}

ReferenceEntry References::Export(const std::shared_ptr<Hold>& hold, int to) {
  ReferenceEntry entry = {static_cast<uint64_t>(hold->owner), hold->id, 0};
  const MutexLock lock(mutex_);
  // An owner reads the frame before any release that follows it.
  if (hold->owner == to || lost_.contains(to) || lost_.contains(hold->owner)) {
    return entry;
  }
  if (hold->owner == rank_) {
    Loan& loan = loans_[hold->id];
    loan.hold = hold;
    ++loan.counts[to];
  } else {
    entry.pin = ++last_id_;
    pins_[entry.pin] = {hold, to};
  }
  return entry;
}

absl::StatusOr<std::shared_ptr<Hold>> References::Import(
    const ReferenceEntry& entry, int from, std::weak_ptr<Router> router) {
  const MutexLock lock(mutex_);
  if (entry.owner >= heard_gone_.size()) {
    return DataLoss("a reference has no owner");
  }
  const auto owner = static_cast<int>(entry.owner);
  if (owner == rank_) {
    const auto loan = loans_.find(entry.id);
    return loan != loans_.end() ? loan->second.hold : nullptr;
  }
  if (owner != from) {
    Send(owner, {.kind = Kind::kAcquire,
                 .detail = static_cast<uint64_t>(from),
                 .references = {entry}});
  }
  return std::make_shared<Hold>(std::move(router), owner, entry.id);
}

absl::Status References::OnFrame(int from, const Frame& frame) {
  Dropped dropped;
  const MutexLock lock(mutex_);
  if (frame.kind == Kind::kAcquire) {
    if (frame.references.size() != 1 || frame.detail >= heard_gone_.size()) {
      return DataLoss("a reference is damaged");
    }
    const auto loan = loans_.find(frame.references[0].id);
    if (loan != loans_.end()) ++loan->second.counts[from];
    Send(frame.detail, {Kind::kUnpin, frame.references[0].pin});
  } else if (frame.kind == Kind::kUnpin) {
    if (auto pin = pins_.extract(frame.id)) {
      dropped.push_back(std::move(pin.mapped().hold));
    }
  } else if (frame.kind == Kind::kGone) {
    heard_gone_[from].insert(frame.id);
    DropHoldsOfTheLost(dropped);
  } else if (const auto loan = loans_.find(frame.id); loan != loans_.end()) {
    auto& [hold, counts] = loan->second;
    if (--counts[from] <= 0) counts.erase(from);
    if (counts.empty()) {
      dropped.push_back(std::move(loans_.extract(loan).mapped().hold));
    }
  }
  return absl::OkStatus();
}

void References::OnLost(int peer) {
  Dropped dropped;
  const MutexLock lock(mutex_);
  lost_.insert(peer);
  for (size_t other = 0; other < heard_gone_.size(); ++other) {
    Send(other, {Kind::kGone, static_cast<uint64_t>(peer)});
  }
  absl::erase_if(pins_, [&](const auto& entry) {
    const Pin& pin = entry.second;
    const bool is_void = pin.receiver == peer || pin.hold->owner == peer;
    if (is_void) dropped.push_back(pin.hold);
    return is_void;
  });
  DropHoldsOfTheLost(dropped);
}

void References::DropHoldsOfTheLost(Dropped& dropped) {
  for (int peer = 0; peer < std::ssize(heard_gone_); ++peer) {
    if (peer != rank_ && !lost_.contains(peer) &&
        !std::ranges::includes(heard_gone_[peer], lost_)) {
      return;
    }
  }
  for (auto loan = loans_.begin(); loan != loans_.end();) {
    auto& [hold, counts] = loan->second;
    for (const uint64_t holder : lost_) counts.erase(static_cast<int>(holder));
    if (counts.empty()) {
      dropped.push_back(std::move(hold));
      loans_.erase(loan++);
    } else {
      ++loan;
    }
  }
}

void References::Clear() {
  decltype(loans_) loans;
  decltype(pins_) pins;
  const MutexLock lock(mutex_);
  for (size_t peer = 0; peer < heard_gone_.size(); ++peer) lost_.insert(peer);
  loans.swap(loans_);
  pins.swap(pins_);
}

}  // namespace tandem::c10d::rpc::internal
