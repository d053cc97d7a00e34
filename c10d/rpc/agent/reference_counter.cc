#include "tandem/c10d/rpc/agent/reference_counter.h"

#include <utility>

#include "tandem/core/async/user_code.h"

namespace tandem::c10d::rpc::internal {

RemoteReference::~RemoteReference() {
  if (owned.value != nullptr) {
    // The value's destructor is user code, which the I/O thread must not run.
    tandem::internal::RunUserCode([value = std::move(owned.value)] {});
  } else if (const std::shared_ptr<AgentInterface> alive = agent.lock()) {
    alive->Release(*this);
  }
}

std::shared_ptr<RemoteReference> ReferenceCounter::Keep(
    OwnedValue owned, std::weak_ptr<AgentInterface> agent) {
  const MutexLock lock(mutex_);
  return std::make_shared<RemoteReference>(std::move(agent), rank_, ++last_id_,
                                           std::move(owned));
}

void ReferenceCounter::Release(const RemoteReference& reference) const {
  Send(reference.owner, {Kind::kRelease, reference.id});
}

void ReferenceCounter::Send(uint64_t to, Frame frame) const {
  if (Link* const link = network_.link(static_cast<int>(to))) {
    link->Send(std::move(frame));
  }
}

ReferenceEntry ReferenceCounter::Export(
    const std::shared_ptr<RemoteReference>& reference, int to) {
  ReferenceEntry entry = {static_cast<uint64_t>(reference->owner),
                          reference->id, 0};
  const MutexLock lock(mutex_);
  // The owner reads this frame before any kRelease that follows it. A lost
  // receiver or owner would never send the frame that undoes a count or a pin.
  if (reference->owner == to || lost_.contains(to) ||
      lost_.contains(reference->owner)) {
    return entry;
  }
  if (reference->owner == rank_) {
    Borrowers& borrowers = borrowers_[reference->id];
    borrowers.reference = reference;
    ++borrowers.counts[to];
  } else {
    entry.pin = ++last_id_;
    pins_[entry.pin] = {reference, to};
  }
  return entry;
}

absl::StatusOr<std::shared_ptr<RemoteReference>> ReferenceCounter::Import(
    const ReferenceEntry& entry, int from,
    std::weak_ptr<AgentInterface> agent) {
  const MutexLock lock(mutex_);
  if (std::cmp_greater_equal(entry.owner, size_)) {
    return DataLoss("a reference has no owner");
  }
  const auto owner = static_cast<int>(entry.owner);
  if (owner == rank_) {
    const auto borrowers = borrowers_.find(entry.id);
    return borrowers != borrowers_.end() ? borrowers->second.reference
                                         : nullptr;
  }
  if (owner != from) {
    Send(owner, {.kind = Kind::kAcquire,
                 .detail = static_cast<uint64_t>(from),
                 .references = {entry}});
  }
  return std::make_shared<RemoteReference>(std::move(agent), owner, entry.id);
}

absl::Status ReferenceCounter::OnFrame(int from, const Frame& frame) {
  Dropped dropped;
  const MutexLock lock(mutex_);
  if (frame.kind == Kind::kAcquire) {
    if (frame.references.size() != 1 ||
        std::cmp_greater_equal(frame.detail, size_)) {
      return DataLoss("a reference is damaged");
    }
    const auto borrowers = borrowers_.find(frame.references[0].id);
    if (borrowers != borrowers_.end()) ++borrowers->second.counts[from];
    Send(frame.detail, {Kind::kUnpin, frame.references[0].pin});
  } else if (frame.kind == Kind::kUnpin) {
    if (auto pin = pins_.extract(frame.id)) {
      dropped.push_back(std::move(pin.mapped().reference));
    }
  } else if (const auto borrowers = borrowers_.find(frame.id);
             borrowers != borrowers_.end()) {
    // The frame is a kRelease.
    auto& [reference, counts] = borrowers->second;
    if (--counts[from] <= 0) counts.erase(from);
    if (counts.empty()) {
      dropped.push_back(
          std::move(borrowers_.extract(borrowers).mapped().reference));
    }
  }
  return absl::OkStatus();
}

void ReferenceCounter::OnLost(int peer) {
  Dropped dropped;
  const MutexLock lock(mutex_);
  lost_.insert(peer);
  absl::erase_if(pins_, [&](const auto& entry) {
    const Pin& pin = entry.second;
    const bool is_obsolete =
        pin.receiver == peer || pin.reference->owner == peer;
    if (is_obsolete) dropped.push_back(pin.reference);
    return is_obsolete;
  });
}

void ReferenceCounter::DropBorrowers(absl::Span<const int> lost) {
  Dropped dropped;
  const MutexLock lock(mutex_);
  for (auto borrowers = borrowers_.begin(); borrowers != borrowers_.end();) {
    auto& [reference, counts] = borrowers->second;
    for (const int rank : lost) counts.erase(rank);
    if (counts.empty()) {
      dropped.push_back(std::move(reference));
      borrowers_.erase(borrowers++);
    } else {
      ++borrowers;
    }
  }
}

void ReferenceCounter::Clear() {
  decltype(borrowers_) borrowers;
  decltype(pins_) pins;
  const MutexLock lock(mutex_);
  for (int peer = 0; peer < size_; ++peer) lost_.insert(peer);
  borrowers.swap(borrowers_);
  pins.swap(pins_);
}

}  // namespace tandem::c10d::rpc::internal
