#ifndef TANDEM_ALLOCATOR_ARENA_H_
#define TANDEM_ALLOCATOR_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tandem/allocator/backing.h"
#include "tandem/allocator/page_table.h"
#include "tandem/allocator/ranges.h"
#include "tandem/allocator/stream_order.h"

namespace tandem::allocator {

// The policy that joins the three layers: which bytes a request gets, and what
// is reclaimed when none are at hand.
//
// A freed block that only its own stream uses is free at once. One that other
// streams use is parked, so that its next owner need not wait for them. Rather
// than grow, a stream takes parked blocks and waits on the device; memory thus
// does not depend on how far ahead the host runs. The CPU has no queue to wait
// in, so there a block stays parked until its uses end.
//
// Once it holds much memory, small blocks get a zone of addresses to
// themselves. One that lives long then cannot split the holes that large ones
// need.
//
// Thread-compatible, and never blocks.
class Arena {
 public:
  using Range = Ranges::Range;

  Arena(std::shared_ptr<Backing> backing, size_t limit_bytes);

  // The backing outlives this until the streams that use it have passed.
  ~Arena();

  const PageTable& pages() const { return pages_; }

  // Takes `size` bytes, a multiple of Ranges::kMinSize, for a stream that must
  // then wait for `waits`. Returns null if nothing fits after reclaiming.
  Range* Take(size_t size, uint64_t stream_id, std::vector<Event>& waits) {
    if (!parked_.empty()) UnparkOldest();
    Range* range = TakeFromZone(size);
    if (range == nullptr ||
        pages_.MissingBytes(range->offset(), range->end()) > 0) {
      range = TakeAfterReclaiming(range, size, /*can_wait=*/stream_id != 0);
    }
    if (range != nullptr && !order_.empty()) {
      waits = order_.Claim(range->offset(), range->end(), stream_id);
    }
    return range;
  }

  // Frees a range that no stream uses.
  void Free(Range* range) { ZoneOf(*range).Free(range); }

  // Frees a range that was taken for `stream_id` and still has `uses`.
  void Free(Range* range, uint64_t stream_id, PendingUses uses);

  // Returns unused pages to the backing until at most `keep_bytes` are held.
  void Trim(size_t keep_bytes);

  // The ends of all uses that keep freed memory from being reclaimed.
  std::vector<Event> PendingEvents() const;

  void ForEachParked(absl::FunctionRef<void(const Range&)> visit) const {
    for (const Parked& parked : parked_) visit(*parked.range);
  }

  // For the error after a failed Take.
  std::string DescribeShortage(size_t live_bytes) const;

 private:
  struct Parked {
    Range* range;
    PendingUses uses;
  };

  static constexpr size_t kMaxSmallBytes = size_t{1} << 20;

  // The second zone wastes up to a page, which from here on is little.
  static constexpr size_t kMinPagesForSmallZone = 32;

  Ranges& ZoneOf(const Range& range) {
    return range.offset() < small_zone_end_ ? small_zone_ : main_zone_;
  }

  Range* TakeFromZone(size_t size) {
    const bool segregate = size <= kMaxSmallBytes &&
                           pages_.committed_pages() >= kMinPagesForSmallZone;
    Range* range = segregate ? small_zone_.Take(size) : nullptr;
    return range != nullptr ? range : main_zone_.Take(size);
  }

  void ForEachFree(absl::FunctionRef<bool(const Range&)> visit) const;
  Range* TakeAfterReclaiming(Range* first_choice, size_t size, bool can_wait);
  Range* TakeCheapest(size_t size);
  bool Commit(const Range& range);
  void UnparkOldest();
  void Unpark(bool unfinished_too);
  void Retire(Range* range, PendingUses uses);

  const size_t limit_bytes_;
  const size_t small_zone_end_;
  Ranges small_zone_;
  Ranges main_zone_;
  StreamOrder order_;
  PageTable pages_;
  std::deque<Parked> parked_;   // Oldest first.
  absl::Status backing_error_;  // From the last Take that needed memory.
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ARENA_H_
