#ifndef TANDEM_ALLOCATOR_CACHE_ARENA_H_
#define TANDEM_ALLOCATOR_CACHE_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "tandem/allocator/address/space.h"
#include "tandem/allocator/cache/idle_ranges.h"
#include "tandem/allocator/streams/stream_order.h"

namespace tandem::allocator {

// Decides when freed memory is given out again. It combines a Space, which
// knows the free addresses, with a StreamOrder, which knows the streams'
// pending uses of them.
//
// A freed block takes one of three paths:
//
// - If no stream uses it, it is free at once. A small one is set aside in
//   IdleRanges, which is emptied before any request misses, grows or trims.
// - If only its own stream still uses it, its range is free at once. The
//   StreamOrder keeps the use, in case another stream takes those bytes.
// - If another stream still uses it, or a use cannot be waited for on the
//   device, the free is deferred: the range stays taken, so that the next
//   request is not made to wait for that use.
//
// A deferred free completes when its uses have finished. It also completes when
// a stream finds no other cached memory: rather than grow, the stream takes the
// range and waits for the uses on the device. Peak memory thus does not depend
// on how far the host runs ahead of the device. The CPU has no queue to wait
// in, so its requests get such a range only after the uses have finished.
//
// Deferred frees that wait for the same streams form a queue. A stream finishes
// its work in order, so a request polls only the front of a queue, however long
// that is. Frees on different threads can be queued slightly out of order, so
// Trim, which runs before any request fails, polls them all.
//
// The caller holds the allocator's lock for every call. Grow and Trim release
// the lock while they call the backing, as Space describes. Nothing else
// blocks.
class Arena {
 public:
  using Range = Ranges::Range;

  // With `keeps_memory`, Trim does nothing, so no memory goes back to the
  // backing before the arena is destroyed.
  Arena(std::unique_ptr<Space> space, bool keeps_memory)
      : space_(std::move(space)), keeps_memory_(keeps_memory) {}

  // Does not block. The Space and its memory outlive the arena until all
  // pending uses have finished.
  ~Arena();

  const Space& space() const { return *space_; }

  // Takes `size` bytes, a multiple of Ranges::kMinSize, from the memory that is
  // already reserved. Returns null if it finds none. `can_wait` says whether
  // the requesting stream can wait for pending uses on the device.
  //
  // The caller must pass the range to AcquireForStream before it is used.
  Range* TakeCached(size_t size, bool can_wait) {
    Range* const idle = idle_.Take(size);
    return idle != nullptr ? idle : Search(size, can_wait);
  }

  // Takes `size` bytes if that needs no search. No stream uses such a range, so
  // it needs no AcquireForStream. Otherwise returns null.
  Range* TakeIdle(size_t size) { return idle_.Take(size); }

  // Takes `size` bytes as TakeCached does, but may reserve more memory from the
  // backing. Returns null if they do not fit; backing_error() then says whether
  // the backing refused.
  Range* Grow(size_t size);

  // Hands a newly taken `range` to a stream. Stores in `waits`, which must be
  // empty, the events that the stream must wait for before it uses the range.
  void AcquireForStream(const Range& range, uint64_t stream_id,
                        std::vector<Event>& waits) {
    if (!order_.empty()) {
      waits = order_.AcquireForStream(range.offset(), range.end(), stream_id);
    }
  }

  // Frees a range that no stream uses.
  void FreeIdle(Range* range) { idle_.KeepOrFree(range); }

  // Frees a range that was taken for `stream_id` and still has `uses`, at once
  // or deferred as the class comment describes.
  void Free(Range* range, uint64_t stream_id, PendingUses uses);

  // Returns unused memory to the backing until at most `keep_bytes` are
  // reserved. Memory with pending uses is kept.
  void Trim(size_t keep_bytes);

  // Returns the end events of all uses that are recorded on freed memory. Some
  // may have finished already.
  std::vector<Event> PendingEvents() const;

  // Calls `visit` for each range whose free is still deferred.
  void ForEachDeferredFree(absl::FunctionRef<void(const Range&)> visit) const {
    for (const auto& [users, deferred] : deferred_frees_) {
      visit(*deferred.range);
    }
  }

  // Returns the backing's error in the last Grow; OK if there was none.
  const absl::Status& backing_error() const { return backing_error_; }

  // Returns the part of an out-of-memory message that says where the memory is:
  // live, cached or pending, with the limit and any error from the backing.
  std::string DescribeShortage(size_t live_bytes) const;

 private:
  // A range whose block has been freed, but which is still taken in the Space.
  struct DeferredFree {
    Range* range;
    PendingUses uses;
  };

  // Identifies a queue: the stream of each use, and whether it is awaitable.
  using Users = absl::InlinedVector<std::pair<uint64_t, bool>, 2>;

  // Implements TakeCached when no idle range has that size.
  Range* Search(size_t size, bool can_wait);

  // Completes `deferred` if its uses have finished or, with `can_wait`, if the
  // remaining ones can be waited for on the device. Returns whether it did, in
  // which case the caller must erase it.
  bool TryToComplete(DeferredFree& deferred, bool can_wait);

  // Frees `range` in the Space, and records `uses` for its next owner.
  void FreeWithUses(Range* range, PendingUses uses);

  std::unique_ptr<Space> space_;
  const bool keeps_memory_;
  StreamOrder order_;
  IdleRanges idle_;
  // A multimap keeps equal keys in the order of insertion, so oldest first.
  std::multimap<Users, DeferredFree> deferred_frees_;
  absl::Status backing_error_;  // From the last Grow.
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHE_ARENA_H_
