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

// An Allocator that caches freed memory and reuses it in stream order. It plays
// the part of PyTorch's CUDA caching allocator, on any Device.
// docs/guides/allocator.md is the guide.
//
// A block is one allocation, owned through its Storage handles. Its memory
// comes from a backing (core/backing.h), and goes back to the cache when the
// last handle drops. It is never given out again while work that was queued on
// it could still disturb its new owner: see Storage::RecordStream.
//
// A request fails with ResourceExhausted only after the allocator has returned
// its unused memory to the backing and waited for the streams that still use
// freed blocks.
//
// A copyable, thread-safe handle. Live blocks keep the allocator alive.
class CachingAllocator : public Allocator {
 public:
  // Creates an allocator for `device`, which reserves no memory until the first
  // request. Returns InvalidArgument if `options` are invalid.
  static absl::StatusOr<CachingAllocator> Create(const Device& device,
                                                 Options options = {});

  // Returns `allocator` as a CachingAllocator, or nullopt if it is not one.
  static std::optional<CachingAllocator> From(const Allocator& allocator);

  Stats stats() const;

  // Returns the memory that no block or stream uses to the backing, like
  // torch.cuda.empty_cache(). Does not wait for streams.
  void Trim() const;

  // Offers `block` to other processes, which map it with Import. The block must
  // come from this allocator, whose memory must be shareable
  // (MemoryKind::kShareable).
  //
  // The future is ready once the work queued so far on the block's stream has
  // finished. The processes must synchronise any later work themselves.
  Future<Offer> Export(const Storage& block) const;

  // Forwards every later request from a stream that is capturing a CUDA graph
  // to `pool`, which must have been made on the same device with
  // Options::for_graphs. With no pool, such requests fail.
  absl::Status RouteCaptures(const std::optional<CachingAllocator>& pool) const;

  // Checks for a missing Storage::RecordStream. Requires
  // Options::check_streams.
  //
  // Waits, for up to Options::reclaim_timeout, for the streams that were busy
  // when blocks were freed. Returns FailedPrecondition if one of them touched a
  // freed block on which it was not recorded. After that, every request fails
  // with the same error.
  absl::Status CheckStreams() const;

  // Starts to record allocations and frees, and discards any recording in
  // progress. Each event takes 48 bytes; those beyond `max_events` are only
  // counted.
  void StartTrace(size_t max_events = size_t{1} << 22) const;

  // Ends the recording and returns it. The trace is empty if the allocator was
  // not recording.
  Trace StopTrace() const;

  // Returns the current layout of the allocator's memory, with the trace so far
  // if one is being recorded.
  Snapshot TakeSnapshot() const;

 private:
  explicit CachingAllocator(Allocator allocator)
      : Allocator(std::move(allocator)) {}
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHING_ALLOCATOR_H_
