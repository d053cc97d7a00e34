#ifndef TANDEM_ALLOCATOR_CACHING_ALLOCATOR_H_
#define TANDEM_ALLOCATOR_CACHING_ALLOCATOR_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/allocator/backing.h"
#include "tandem/allocator/snapshot.h"
#include "tandem/allocator/stats.h"
#include "tandem/allocator/trace.h"
#include "tandem/core/device.h"
#include "tandem/core/storage.h"

namespace tandem::allocator {

struct Options {
  // The most memory to hold from the backing. By default, as much as the
  // machine has.
  std::optional<size_t> limit_bytes;

  // Where the memory comes from; it must serve no other allocator. By default,
  // private host memory with addresses for twice the limit.
  std::shared_ptr<Backing> backing;

  // Every block starts at a multiple of this: a power of two from 64 to 4096.
  size_t alignment = 64;

  // How long a request may wait for streams to finish with freed memory before
  // it reports that there is none.
  absl::Duration reclaim_timeout = absl::Seconds(30);

  // Is given the size of a request that would otherwise fail, so that it can
  // free blocks or make another library give up memory. It runs once for the
  // request, on that thread and under no lock, perhaps on several threads at
  // once. Its own allocations call no such callback. It must not own a handle
  // to this allocator or its blocks, which would then keep each other alive.
  std::function<void(size_t bytes)> on_pressure;
};

// An Allocator that keeps freed memory for reuse, in stream order.
//
// A block is never given out while work that was queued on it could still
// disturb its new owner: see Storage::RecordStream. A request fails, with
// ResourceExhausted, only after unused pages were returned and pending uses
// were waited for.
//
// A copyable, thread-safe handle. Blocks keep the allocator alive.
class CachingAllocator : public Allocator {
 public:
  static absl::StatusOr<CachingAllocator> Create(const Device& device,
                                                 Options options = {});

  Stats stats() const;

  // Returns every page that no block or stream uses to the backing.
  void Trim() const;

  // Records allocations and frees, at 48 bytes each, until there are
  // `max_events`. It discards any recording in progress.
  void StartTrace(size_t max_events = size_t{1} << 22) const;

  // Ends the recording and returns it; empty if there was none.
  Trace StopTrace() const;

  Snapshot TakeSnapshot() const;

 private:
  class Impl;

  explicit CachingAllocator(Ref<AllocatorImpl> impl)
      : Allocator(std::move(impl)) {}

  Impl& state() const;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHING_ALLOCATOR_H_
