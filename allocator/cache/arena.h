#ifndef TANDEM_ALLOCATOR_CACHE_ARENA_H_
#define TANDEM_ALLOCATOR_CACHE_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tandem/allocator/address/space.h"
#include "tandem/allocator/streams/stream_order.h"

namespace tandem::allocator {

// The policy that joins a Space and a StreamOrder: when freed bytes are given
// out again.
//
// A freed block that only its own stream uses is free at once. One that other
// streams use is parked, so that its next owner need not wait for them. Rather
// than grow, a stream takes parked blocks and waits on the device; memory thus
// does not depend on how far ahead the host runs. The CPU has no queue to wait
// in, so there a block stays parked until its uses end.
//
// It is called under the allocator's lock, which Grow and Trim release as Space
// describes. Nothing else blocks.
class Arena {
 public:
  using Range = Ranges::Range;

  // One that `keeps_memory` returns none to the backing before its end.
  Arena(std::unique_ptr<Space> space, bool keeps_memory)
      : space_(std::move(space)), keeps_memory_(keeps_memory) {}

  // The memory outlives this until the streams that use it have passed.
  ~Arena();

  const Space& space() const { return *space_; }

  // Takes `size` bytes, a multiple of Ranges::kMinSize, from the memory at
  // hand; or returns null. The caller then claims them.
  Range* TakeCached(size_t size, bool can_wait) {
    if (parked_.empty()) return space_->TakeCached(size);
    return TakeCachedOrParked(size, can_wait);
  }

  // Takes them with more memory from the backing; or returns null.
  Range* Grow(size_t size);

  // Adds to `waits` what a stream must wait for before it uses `range`.
  void Claim(const Range& range, uint64_t stream_id,
             std::vector<Event>& waits) {
    if (!order_.empty()) {
      waits = order_.Claim(range.offset(), range.end(), stream_id);
    }
  }

  // Frees a range that was taken for `stream_id` and still has `uses`.
  void Free(Range* range, uint64_t stream_id, PendingUses uses);

  // Returns unused memory to the backing until at most `keep_bytes` are held.
  void Trim(size_t keep_bytes);

  // The ends of the uses that keep freed memory from being reclaimed.
  std::vector<Event> PendingEvents() const;

  void ForEachParked(absl::FunctionRef<void(const Range&)> visit) const {
    for (const Parked& parked : parked_) visit(*parked.range);
  }

  // For the error after a failed Grow.
  const absl::Status& backing_error() const { return backing_error_; }
  std::string DescribeShortage(size_t live_bytes) const;

 private:
  struct Parked {
    Range* range;
    PendingUses uses;
  };

  Range* TakeCachedOrParked(size_t size, bool can_wait);
  void Unpark(bool can_wait);
  void Retire(Range* range, PendingUses uses);

  std::unique_ptr<Space> space_;
  const bool keeps_memory_;
  StreamOrder order_;
  std::deque<Parked> parked_;   // Oldest first.
  absl::Status backing_error_;  // From the last Grow.
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHE_ARENA_H_
