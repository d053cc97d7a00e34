#include "tandem/allocator/cache/arena.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_format.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/future.h"

namespace tandem::allocator {

Arena::~Arena() {
  // Destroy the Space once the pending uses have finished. That calls the
  // backing, which may be the user's code, or may make driver calls that this
  // thread is not allowed to make; hence RunUserCode.
  internal::RunUserCode(
      [pending = PendingEvents(), space = std::move(space_)]() mutable {
        JoinAll(pending).OnReady(
            [space = std::move(space)](const absl::Status&) {});
      });
}

Arena::Range* Arena::Grow(size_t size) {
  idle_.FreeAll();
  const absl::StatusOr<Range*> range =
      space_->Grow(size, [this](size_t keep_bytes) { Trim(keep_bytes); });
  backing_error_ = range.status();
  return range.value_or(nullptr);
}

void Arena::Free(Range* range, uint64_t stream_id, PendingUses uses) {
  const bool must_defer = std::ranges::any_of(uses, [&](const PendingUse& use) {
    return (use.stream_id != stream_id || !use.awaitable) && !use.end.IsReady();
  });
  if (must_defer) {
    Users users;
    for (const PendingUse& use : uses) {
      users.emplace_back(use.stream_id, use.awaitable);
    }
    deferred_frees_.emplace(std::move(users),
                            DeferredFree{range, std::move(uses)});
  } else {
    FreeWithUses(range, std::move(uses));
  }
}

void Arena::Trim(size_t keep_bytes) {
  if (keeps_memory_) return;
  idle_.FreeAll();
  for (auto next = deferred_frees_.begin(); next != deferred_frees_.end();) {
    next = TryToComplete(next->second, /*can_wait=*/false)
               ? deferred_frees_.erase(next)
               : std::next(next);
  }
  order_.ForgetFinished();
  space_->Trim(keep_bytes, order_);
}

std::vector<Event> Arena::PendingEvents() const {
  std::vector<Event> events;
  const auto add = [&](size_t /*size*/, const PendingUses& uses) {
    for (const PendingUse& use : uses) events.push_back(use.end);
  };
  for (const auto& [users, deferred] : deferred_frees_) {
    add(deferred.range->size(), deferred.uses);
  }
  order_.ForEachPending(add);
  return events;
}

std::string Arena::DescribeShortage(size_t live_bytes) const {
  size_t pending_bytes = 0;
  const auto add = [&](size_t size, const PendingUses& uses) {
    if (!AllDone(uses)) pending_bytes += size;
  };
  for (const auto& [users, deferred] : deferred_frees_) {
    add(deferred.range->size(), deferred.uses);
  }
  order_.ForEachPending(add);
  const size_t limit = space_->limit_bytes();
  const size_t unit = space_->unit();
  const std::string rounding =
      limit % unit == 0 ? ""
                        : absl::StrFormat(", which is %d in whole units of %d",
                                          limit - limit % unit, unit);
  return absl::StrFormat(
      "%d bytes are live, %d cached and %d pending on streams; the largest "
      "free run is %d and the limit %d%s%s%s",
      live_bytes, space_->reserved_bytes() - live_bytes - pending_bytes,
      pending_bytes, space_->LargestFreeRun(), limit, rounding,
      backing_error_.ok() ? "" : "; the backing said: ",
      backing_error_.message());
}

Arena::Range* Arena::Search(size_t size, bool can_wait) {
  // Poll only one queue unless the request misses, so that a hit has a constant
  // amortised cost.
  auto next = deferred_frees_.begin();
  while (next != deferred_frees_.end() &&
         TryToComplete(next->second, /*can_wait=*/false)) {
    next = deferred_frees_.erase(next);
  }
  // Prefer memory that is already free to ranges that other streams still use.
  if (Range* range = space_->TakeCached(size)) return range;
  if (idle_.FreeAll()) {
    if (Range* range = space_->TakeCached(size)) return range;
  }
  if (next == deferred_frees_.end()) return nullptr;
  while (next != deferred_frees_.end()) {
    next = TryToComplete(next->second, can_wait)
               ? deferred_frees_.erase(next)
               : deferred_frees_.upper_bound(next->first);
  }
  return space_->TakeCached(size);
}

bool Arena::TryToComplete(DeferredFree& deferred, bool can_wait) {
  if (AllDone(deferred.uses)) {
    deferred.range->Free();
    return true;
  }
  const auto allows_reuse = [](const PendingUse& use) {
    return use.awaitable || use.end.IsReady();
  };
  if (!can_wait || !std::ranges::all_of(deferred.uses, allows_reuse)) {
    return false;
  }
  FreeWithUses(deferred.range, std::move(deferred.uses));
  return true;
}

void Arena::FreeWithUses(Range* range, PendingUses uses) {
  order_.AddUses(range->offset(), range->end(), std::move(uses));
  range->Free();
}

}  // namespace tandem::allocator
