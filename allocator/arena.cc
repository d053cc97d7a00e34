#include "tandem/allocator/arena.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "tandem/core/future.h"

namespace tandem::allocator {
namespace {

// The small zone gets only addresses beyond the limit, so that the largest
// block still fits in the main one.
size_t SmallZoneBytes(const Backing::Layout& layout, size_t limit_bytes) {
  constexpr size_t kMaxBytes = size_t{64} << 30;
  const size_t spare = layout.capacity - std::min(layout.capacity, limit_bytes);
  return std::min(spare / 4, kMaxBytes) / layout.page_size * layout.page_size;
}

}  // namespace

Arena::Arena(std::shared_ptr<Backing> backing, size_t limit_bytes)
    : limit_bytes_(limit_bytes),
      small_zone_end_(SmallZoneBytes(backing->layout(), limit_bytes)),
      small_zone_(0, small_zone_end_),
      main_zone_(small_zone_end_, backing->layout().capacity),
      pages_(std::move(backing)) {}

Arena::~Arena() {
  JoinAll(PendingEvents())
      .OnReady([backing = pages_.backing()](const absl::Status&) {});
}

void Arena::Free(Range* range, uint64_t stream_id, PendingUses uses) {
  const bool others_use_it =
      std::any_of(uses.begin(), uses.end(), [&](const PendingUse& use) {
        return use.stream_id != stream_id && !use.end.IsReady();
      });
  if (others_use_it) {
    parked_.push_back({range, std::move(uses)});
  } else {
    Retire(range, std::move(uses));
  }
}

void Arena::Trim(size_t keep_bytes) {
  Unpark(/*unfinished_too=*/false);
  order_.ForgetFinished();
  ForEachFree([&](const Range& range) {
    if (pages_.committed_bytes() <= keep_bytes) return false;
    order_.ForEachUnused(
        range.offset(), range.end(),
        [&](size_t begin, size_t end) { pages_.Release(begin, end); });
    return true;
  });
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
  for (const Parked& parked : parked_) pending_bytes += parked.range->size();
  order_.ForEachPending(
      [&](size_t size, const PendingUses&) { pending_bytes += size; });

  // A run counts only as far as the limit lets it have memory.
  const size_t room = limit_bytes_ - pages_.committed_bytes();
  size_t largest_run = 0;
  ForEachFree([&](const Range& range) {
    const size_t missing = pages_.MissingBytes(range.offset(), range.end());
    const size_t beyond_limit =
        std::min(missing - std::min(missing, room), range.size());
    largest_run = std::max(largest_run, range.size() - beyond_limit);
    return true;
  });
  return absl::StrFormat(
      "%d bytes are live, %d cached and %d pending on streams; the largest "
      "free run is %d and the limit %d%s%s",
      live_bytes, pages_.committed_bytes() - live_bytes - pending_bytes,
      pending_bytes, largest_run, limit_bytes_,
      backing_error_.ok() ? "" : "; the backing said: ",
      backing_error_.message());
}

void Arena::ForEachFree(absl::FunctionRef<bool(const Range&)> visit) const {
  bool go_on = true;
  main_zone_.ForEachFree(
      [&](const Range& range) { return go_on = visit(range); });
  if (go_on) small_zone_.ForEachFree(visit);
}

Arena::Range* Arena::TakeAfterReclaiming(Range* first_choice, size_t size,
                                         bool can_wait) {
  backing_error_ = absl::OkStatus();
  Range* range = first_choice;
  if (!parked_.empty()) {
    if (range != nullptr) Free(range);
    Unpark(/*unfinished_too=*/can_wait);
    range = TakeFromZone(size);
  }
  if (range != nullptr && Commit(*range)) return range;
  if (range != nullptr) Free(range);
  range = TakeCheapest(size);
  if (range == nullptr || Commit(*range)) return range;
  Free(range);
  return nullptr;
}

// Size classes can miss a hole that fits, and know nothing of pages. So before
// it fails, a request looks at every free range for the one that lacks least
// memory.
Arena::Range* Arena::TakeCheapest(size_t size) {
  const Range* cheapest = nullptr;
  size_t least_missing = SIZE_MAX;
  ForEachFree([&](const Range& range) {
    if (range.size() < size) return true;
    const size_t missing =
        pages_.MissingBytes(range.offset(), range.offset() + size);
    if (missing < least_missing) cheapest = &range;
    least_missing = std::min(least_missing, missing);
    return least_missing > 0;
  });
  return cheapest == nullptr ? nullptr
                             : ZoneOf(*cheapest).TakeFrom(*cheapest, size);
}

// The range is already taken, so trimming spares its pages.
bool Arena::Commit(const Range& range) {
  const size_t missing = pages_.MissingBytes(range.offset(), range.end());
  if (missing > limit_bytes_) return false;
  if (pages_.committed_bytes() > limit_bytes_ - missing) {
    Trim(limit_bytes_ - missing);
  }
  if (pages_.committed_bytes() > limit_bytes_ - missing) return false;
  if (pages_.Commit(range.offset(), range.end()).ok()) return true;
  // The backing has a limit of its own.
  Trim(0);
  backing_error_ = pages_.Commit(range.offset(), range.end());
  return backing_error_.ok();
}

// Streams finish in order, so looking at the oldest keeps the list short at a
// constant cost for each request.
void Arena::UnparkOldest() {
  while (!parked_.empty() && AllDone(parked_.front().uses)) {
    Free(parked_.front().range);
    parked_.pop_front();
  }
}

void Arena::Unpark(bool unfinished_too) {
  for (Parked& parked : std::exchange(parked_, {})) {
    if (unfinished_too || AllDone(parked.uses)) {
      Retire(parked.range, std::move(parked.uses));
    } else {
      parked_.push_back(std::move(parked));
    }
  }
}

void Arena::Retire(Range* range, PendingUses uses) {
  order_.Retire(range->offset(), range->end(), std::move(uses));
  Free(range);
}

}  // namespace tandem::allocator
