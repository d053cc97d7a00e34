#ifndef TANDEM_ALLOCATOR_CACHING_ALLOCATOR_H_
#define TANDEM_ALLOCATOR_CACHING_ALLOCATOR_H_

#include <cstddef>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/allocator/options.h"
#include "tandem/allocator/sharing.h"
#include "tandem/allocator/snapshot.h"
#include "tandem/allocator/stats.h"
#include "tandem/allocator/trace.h"
#include "tandem/core/device.h"
#include "tandem/core/storage.h"

namespace tandem::allocator {

// An Allocator that keeps freed memory for reuse, in stream order.
//
// A block is never given out while work that was queued on it could still
// disturb its new owner: see Storage::RecordStream. A request fails, with
// ResourceExhausted, only after unused memory was returned and pending uses
// were waited for.
//
// A copyable, thread-safe handle. Blocks keep the allocator alive.
class CachingAllocator : public Allocator {
 public:
  static absl::StatusOr<CachingAllocator> Create(const Device& device,
                                                 Options options = {});

  Stats stats() const;

  // Returns the memory that no block or stream uses to the backing.
  void Trim() const;

  // Offers `block` to other processes. It must come from this allocator, whose
  // memory must be shareable. The future is ready once the work queued so far
  // on the block's stream has ended; later work is for the processes to order.
  Future<Offer> Export(const Storage& block) const;

  // From now on, sends the requests of streams that are capturing a CUDA graph
  // to `pool`, which was made with Options::for_graphs. With no pool they fail.
  absl::Status RouteCaptures(const std::optional<CachingAllocator>& pool) const;

  // With Options::check_streams: waits for the streams that were busy when
  // blocks were freed, and returns FailedPrecondition if one touched a block on
  // which it was not recorded. After such a miss, every request fails too.
  absl::Status CheckStreams() const;

  // Records allocations and frees, at 48 bytes each, until there are
  // `max_events`. It discards any recording in progress.
  void StartTrace(size_t max_events = size_t{1} << 22) const;

  // Ends the recording and returns it; empty if there was none.
  Trace StopTrace() const;

  Snapshot TakeSnapshot() const;

 private:
  explicit CachingAllocator(Ref<tandem::internal::AllocatorImpl> impl)
      : Allocator(std::move(impl)) {}
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHING_ALLOCATOR_H_
