#include "tandem/allocator/streams/stream_order.h"

#include <algorithm>
#include <utility>

namespace tandem::allocator {

bool AllDone(const PendingUses& uses) {
  return std::all_of(uses.begin(), uses.end(),
                     [](const PendingUse& use) { return use.end.IsReady(); });
}

void StreamOrder::AddUses(size_t begin, size_t end, PendingUses uses) {
  // Record finished uses too: asking a GPU whether they have finished would
  // cost more than recording them.
  spans_.emplace(end, Span{begin, std::move(uses)});
}

std::vector<Event> StreamOrder::AcquireForStream(size_t begin, size_t end,
                                                 uint64_t stream_id) {
  std::vector<Event> waits;
  auto next = spans_.upper_bound(begin);
  while (next != spans_.end() && next->second.begin < end) {
    auto& [span_end, span] = *next;
    for (const PendingUse& use : span.uses) {
      if (use.stream_id != stream_id && !use.end.IsReady()) {
        waits.push_back(use.end);
      }
    }
    // The parts of the span outside [begin, end) keep their uses.
    if (span.begin < begin) spans_.emplace(begin, span);
    if (span_end > end) {
      span.begin = end;
      break;
    }
    next = spans_.erase(next);
  }
  return waits;
}

void StreamOrder::ForgetFinished() {
  std::erase_if(spans_,
                [](const auto& entry) { return AllDone(entry.second.uses); });
}

bool StreamOrder::HasUses(size_t begin, size_t end) const {
  const auto next = spans_.upper_bound(begin);
  return next != spans_.end() && next->second.begin < end;
}

void StreamOrder::ForEachUnused(
    size_t begin, size_t end,
    absl::FunctionRef<void(size_t, size_t)> visit) const {
  for (auto next = spans_.upper_bound(begin);
       next != spans_.end() && next->second.begin < end; ++next) {
    if (begin < next->second.begin) visit(begin, next->second.begin);
    begin = next->first;
  }
  if (begin < end) visit(begin, end);
}

void StreamOrder::ForEachPending(
    absl::FunctionRef<void(size_t, const PendingUses&)> visit) const {
  for (const auto& [end, span] : spans_) visit(end - span.begin, span.uses);
}

}  // namespace tandem::allocator
