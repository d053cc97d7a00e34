#ifndef TANDEM_ALLOCATOR_CACHE_CACHE_H_
#define TANDEM_ALLOCATOR_CACHE_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/allocator/address/spin_lock.h"
#include "tandem/allocator/cache/arena.h"
#include "tandem/allocator/options.h"
#include "tandem/allocator/sharing/exporter.h"
#include "tandem/allocator/snapshot.h"
#include "tandem/allocator/stats.h"
#include "tandem/allocator/streams/stream_checker.h"
#include "tandem/allocator/trace.h"
#include "tandem/core/deadline.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/storage.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {

// The implementation of CachingAllocator, which all of its handles share. It
// adds to an Arena the locking, the Storage owners, tracing, and the steps of
// reclaiming memory that may block.
//
// A request goes through these steps, and stops at the first that finds room:
//
//   1. TakeCached        Reuse memory that is already reserved.
//   2. TakeByGrowing     Reserve more, returning unused memory if need be.
//   3. TakeAfterWaiting  Wait for streams to finish with freed memory.
//   4. TakeByReclaiming  Call Options::on_pressure, and repeat step 3.
//
// Thread-safe: any thread may allocate or free, and the cache has no thread of
// its own. `lock_` guards the mutable state. It is never held across a call to
// the backing, so frees and cached requests go on meanwhile, and the slowest
// thing that they do under it is to poll an event. `backing_mutex_` is taken
// before `lock_`, and lets one thread at a time grow or trim.
//
// In a child made by fork, a cache of private host memory goes on working. Any
// other refuses requests, and ignores frees and Trim.
class Cache final : public tandem::internal::AllocatorImpl {
 public:
  // `options` must come from internal::CompleteOptions.
  Cache(const Device& device, const Options& options);

  absl::StatusOr<Storage> Allocate(size_t bytes, const Stream& stream) override;

  bool for_graphs() const { return for_graphs_; }
  // Sets the allocator that serves capturing streams. Null removes it.
  void set_graph_pool(Ref<tandem::internal::AllocatorImpl> pool);
  Exporter& exporter() { return exporter_; }

  // Returns whether this is a child made by fork that may not use the cache.
  bool belongs_to_parent() const {
    return !works_in_child_ && stamp_.inherited();
  }

  // Each of these implements the CachingAllocator method of the same name.
  Stats stats();
  void Trim();
  absl::Status CheckStreams();
  void StartTrace(size_t max_events);
  Trace StopTrace();
  Snapshot TakeSnapshot();

 private:
  // The owner behind the Storage handles of one allocation. Block objects are
  // recycled, so a cached allocation makes no heap call.
  class Block final : public tandem::internal::StorageOwner {
   public:
    explicit Block(Cache& cache) : cache_(cache) {}

    // Returns the first handle to this block, allocated on `stream`.
    Storage MakeStorage(const Stream& stream) {
      if (!stream.is_cpu()) set_stream(stream);
      return {data(), bytes, Ref<tandem::internal::StorageOwner>::Adopt(this)};
    }

    Allocator allocator() const override {
      return Allocator(Ref<tandem::internal::AllocatorImpl>::Share(&cache_));
    }
    Allocator allocator_for_results() const override {
      return cache_.allocator_for_results_ ? *cache_.allocator_for_results_
                                           : allocator();
    }
    std::byte* data() const {
      return range == nullptr ? nullptr : ToPointer(range->offset());
    }

    Arena::Range* range = nullptr;  // Null if no bytes were asked for.
    size_t bytes = 0;               // The requested size.
    uint64_t id = 0;                // Zero while the object is spare.
    uint64_t stream_id = 0;         // The stream that it was allocated on.
    Block* next_spare = nullptr;    // The next in Cache::spare_blocks_.

   private:
    // Frees the block. Runs on the thread that drops the last handle.
    void Destroy() override;

    // Records an event on each stream that may still use the block, and returns
    // them. With Options::check_streams, returns instead a single use, which
    // lasts until the checker has finished with the block.
    PendingUses RecordPendingUses();

    Cache& cache_;
  };

  // A Trace while it is being recorded.
  struct Recording {
    // Timestamps and appends `event`, or counts it as dropped if the trace is
    // full.
    void Add(TraceEvent event);

    size_t max_events;
    Stopwatch since_start;
    Trace trace;
  };

  // One call to Allocate.
  struct Request {
    size_t bytes;
    uint64_t stream_id;  // Zero for the CPU.
    // Output: what the stream must wait for before it uses the block.
    std::vector<Event> waits;
  };

  void Destroy() override {
    if (!belongs_to_parent()) delete this;
  }

  // Returns the trace event, with no timestamp, for allocating or freeing
  // `block`.
  static TraceEvent EventFor(const Block& block, bool is_free);

  // The general path of Allocate, through the steps of the class comment.
  [[gnu::noinline]] absl::StatusOr<Storage> AllocateInSteps(
      size_t bytes, const Stream& stream);

  // Handles a request that this cache must not serve itself, by forwarding it
  // to the graph pool. Fails if there is no pool, or if this cache is a pool
  // and the stream is not capturing.
  absl::StatusOr<Storage> AllocateFromGraphPool(size_t bytes,
                                                const Stream& stream);

  // Allocates from the memory that is already reserved, or returns null.
  Block* TakeCached(Request& request) ABSL_LOCKS_EXCLUDED(lock_);

  // Allocates with more memory from the backing, or returns null if the limit
  // or the backing does not allow it.
  Block* TakeByGrowing(Request& request) ABSL_LOCKS_EXCLUDED(lock_);

  // Blocks while streams finish with freed memory, and retries the request as
  // they do. Returns null once nothing is left to wait for, or after
  // `reclaim_timeout_`.
  Block* TakeAfterWaiting(Request& request);

  // Runs steps 2 to 4 of the class comment. Returns the error for the user if
  // the request still does not fit.
  absl::StatusOr<Block*> TakeByReclaiming(Request& request);

  // Makes `stream` wait for `waits`, the earlier uses of a new `block`, and
  // returns true. A GPU cannot wait for a host stream, nor for a lazy event of
  // a stream that is now capturing. In that case this frees the block, which is
  // withheld until those uses have finished, and returns false. For the CPU,
  // and in a graph pool, the host waits instead.
  bool OrderOrWithhold(Block& block, const std::vector<Event>& waits,
                       const Stream& stream) ABSL_LOCKS_EXCLUDED(lock_);

  // Has the lazy events of freed blocks recorded, and waits for a moment. Even
  // an idle stream takes some microseconds to pass a new event.
  void AwaitLazyEvents() ABSL_LOCKS_EXCLUDED(lock_);

  // Returns a live Block that owns `range`, and counts and traces the
  // allocation.
  Block* NewBlock(Arena::Range* range, size_t bytes, uint64_t stream_id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  // Makes `block` a spare, and counts and traces the free. The caller frees its
  // range. If this was the last live block, returns `self_`, which the caller
  // must drop only after it has released `lock_`; otherwise returns null.
  Ref<Cache> Recycle(Block& block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  // Whether the memory comes from a GPU's driver.
  const bool calls_driver_;
  // A device's default stream never captures, so the driver need not be asked.
  const uint64_t default_stream_id_;
  // The limit. A larger request fails with no attempt to reclaim memory.
  const size_t max_request_bytes_;
  const size_t alignment_;
  const absl::Duration reclaim_timeout_;
  const std::function<void(size_t)> on_pressure_;
  const bool for_graphs_;
  const std::optional<Allocator> allocator_for_results_;
  // Whether the cache is for host memory, with no checker and no graphs.
  const bool needs_no_checks_;
  const bool works_in_child_;
  const ForkStamp stamp_;
  // Null unless Options::check_streams is set.
  const std::shared_ptr<StreamChecker> checker_;

  Mutex backing_mutex_ ABSL_ACQUIRED_BEFORE(lock_);
  // Set only if `works_in_child_`, so that fork never waits for a GPU.
  std::optional<LockAcrossFork> backing_mutex_across_fork_;
  SpinLock lock_;
  const LockAcrossFork lock_across_fork_{lock_};
  Arena arena_ ABSL_GUARDED_BY(lock_);
  // Every Block object, live or spare. A deque never moves its elements.
  std::deque<Block> blocks_ ABSL_GUARDED_BY(lock_);
  Block* spare_blocks_ ABSL_GUARDED_BY(lock_) = nullptr;
  // The id of the newest block, and so the number of allocations so far.
  uint64_t last_id_ ABSL_GUARDED_BY(lock_) = 0;
  // Set between StartTrace and StopTrace.
  std::optional<Recording> recording_ ABSL_GUARDED_BY(lock_);
  size_t live_bytes_ ABSL_GUARDED_BY(lock_) = 0;
  size_t peak_live_bytes_ ABSL_GUARDED_BY(lock_) = 0;
  Ref<tandem::internal::AllocatorImpl> graph_pool_ ABSL_GUARDED_BY(lock_);

  // While any block is live, `self_` keeps the cache alive. One reference for
  // all blocks saves each block two atomic updates of the reference count.
  size_t live_blocks_ ABSL_GUARDED_BY(lock_) = 0;
  Ref<Cache> self_ ABSL_GUARDED_BY(lock_);

  Exporter exporter_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHE_CACHE_H_
