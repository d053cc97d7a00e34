#include "tandem/allocator/cache/arena.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/future.h"

namespace tandem::allocator {

Arena::~Arena() {
  // A backing is the user's code, or makes calls that this thread may not.
  internal::RunUserCode(
      [pending = PendingEvents(), space = std::move(space_)]() mutable {
        JoinAll(pending).OnReady(
            [space = std::move(space)](const absl::Status&) {});
      });
}

Arena::Range* Arena::Grow(size_t size) {
  const absl::StatusOr<Range*> range =
      space_->Grow(size, [this](size_t keep_bytes) { Trim(keep_bytes); });
  backing_error_ = range.status();
  return range.value_or(nullptr);
}

void Arena::Free(Range* range, uint64_t stream_id, PendingUses uses) {
  const bool must_park = std::ranges::any_of(uses, [&](const PendingUse& use) {
    return (use.stream_id != stream_id || !use.awaitable) && !use.end.IsReady();
  });
  if (must_park) {
    parked_.push_back({range, std::move(uses)});
  } else {
    Retire(range, std::move(uses));
  }
}

void Arena::Trim(size_t keep_bytes) {
  if (keeps_memory_) return;
  Unpark(/*can_wait=*/false);
  order_.ForgetFinished();
  space_->Trim(keep_bytes, order_);
}

std::vector<Event> Arena::PendingEvents() const {
  std::vector<Event> events;
  const auto add = [&](size_t /*size*/, const PendingUses& uses) {
    for (const PendingUse& use : uses) events.push_back(use.end);
  };
  for (const Parked& parked : parked_) add(parked.range->size(), parked.uses);
  order_.ForEachPending(add);
  return events;
}

std::string Arena::DescribeShortage(size_t live_bytes) const {
  size_t pending_bytes = 0;
  const auto add = [&](size_t size, const PendingUses& uses) {
    if (!AllDone(uses)) pending_bytes += size;
  };
  for (const Parked& parked : parked_) add(parked.range->size(), parked.uses);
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
      live_bytes, space_->held_bytes() - live_bytes - pending_bytes,
      pending_bytes, space_->LargestFreeRun(), limit, rounding,
      backing_error_.ok() ? "" : "; the backing said: ",
      backing_error_.message());
}

Arena::Range* Arena::TakeCachedOrParked(size_t size, bool can_wait) {
  // Streams finish in order, so looking at the oldest keeps the list short at a
  // constant cost for each request.
  while (!parked_.empty() && AllDone(parked_.front().uses)) {
    parked_.front().range->Free();
    parked_.pop_front();
  }
  if (Range* range = space_->TakeCached(size)) return range;
  Unpark(can_wait);
  return space_->TakeCached(size);
}

void Arena::Unpark(bool can_wait) {
  for (Parked& parked : std::exchange(parked_, {})) {
    if (AllDone(parked.uses)) {
      parked.range->Free();
    } else if (can_wait &&
               std::ranges::all_of(parked.uses, [](const PendingUse& use) {
                 return use.awaitable || use.end.IsReady();
               })) {
      Retire(parked.range, std::move(parked.uses));
    } else {
      parked_.push_back(std::move(parked));
    }
  }
}

void Arena::Retire(Range* range, PendingUses uses) {
  order_.Retire(range->offset(), range->end(), std::move(uses));
  range->Free();
}

}  // namespace tandem::allocator
