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
#include "tandem/core/storage.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {

// What the handles of one CachingAllocator share: an Arena, the locks around
// it, and the steps of reclaiming that may block.
//
// `lock_` is never held across a call to the backing, so frees and cached
// requests go on meanwhile; the slowest thing under it is a poll of an event.
// `backing_mutex_` comes first, and lets one thread at a time into the backing.
class Cache final : public tandem::internal::AllocatorImpl {
 public:
  // `options` are complete.
  Cache(const Device& device, const Options& options);

  absl::StatusOr<Storage> Allocate(size_t bytes, const Stream& stream) override;

  bool for_graphs() const { return for_graphs_; }
  void set_graph_pool(Ref<tandem::internal::AllocatorImpl> pool);
  Exporter& exporter() { return exporter_; }

  // As in CachingAllocator.
  Stats stats();
  void Trim();
  absl::Status CheckStreams();
  void StartTrace(size_t max_events);
  Trace StopTrace();
  Snapshot TakeSnapshot();

 private:
  // The owner behind each Storage. These are recycled, so a cached allocation
  // makes no heap call.
  class Block final : public tandem::internal::StorageOwner {
   public:
    explicit Block(Cache& cache) : cache_(cache) {}

    Storage Open(const Stream& stream) {
      if (!stream.is_cpu()) set_stream(stream);
      return {data(), bytes, Ref<tandem::internal::StorageOwner>::Adopt(this)};
    }

    tandem::internal::AllocatorImpl* allocator() const override {
      return &cache_;
    }
    std::byte* data() const {
      return range == nullptr ? nullptr : ToPointer(range->offset());
    }

    Arena::Range* range = nullptr;  // Null if no bytes were asked for.
    size_t bytes = 0;
    uint64_t id = 0;  // Zero while it is spare.
    uint64_t stream_id = 0;
    Block* next_spare = nullptr;

   private:
    void Destroy() override;
    PendingUses MarkUses();

    Cache& cache_;
  };

  // A Trace while it is being recorded.
  struct Recording {
    void Add(TraceEvent event);

    size_t max_events;
    Stopwatch since_start;
    Trace trace;
  };

  // A request, and what its stream must wait for before it uses the block.
  struct Request {
    size_t bytes;
    uint64_t stream_id;
    std::vector<Event> waits;
  };

  static TraceEvent EventFor(const Block& block, bool is_free);

  absl::StatusOr<Storage> AllocateElsewhere(size_t bytes, const Stream& stream);

  // These return null if the request does not fit.
  Block* TakeCached(Request& request) ABSL_LOCKS_EXCLUDED(lock_);
  Block* TakeGrowing(Request& request) ABSL_LOCKS_EXCLUDED(lock_);
  Block* TakeAfterWaiting(Request& request);
  absl::StatusOr<Block*> TakeByReclaiming(Request& request);

  Block* NewBlock(Arena::Range* range, size_t bytes, uint64_t stream_id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  // Returns the cache's hold on itself if this was the last block.
  Ref<Cache> Recycle(Block& block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  const bool calls_driver_;  // Whether its memory comes from a GPU's driver.
  const size_t max_request_;
  const size_t alignment_;
  const absl::Duration reclaim_timeout_;
  const std::function<void(size_t)> on_pressure_;
  const bool for_graphs_;
  const std::shared_ptr<StreamChecker> checker_;  // Usually null.

  Mutex backing_mutex_ ABSL_ACQUIRED_BEFORE(lock_);
  SpinLock lock_;
  Arena arena_ ABSL_GUARDED_BY(lock_);
  std::deque<Block> blocks_ ABSL_GUARDED_BY(lock_);
  Block* spare_blocks_ ABSL_GUARDED_BY(lock_) = nullptr;
  uint64_t last_id_ ABSL_GUARDED_BY(lock_) = 0;
  std::optional<Recording> recording_ ABSL_GUARDED_BY(lock_);
  size_t live_bytes_ ABSL_GUARDED_BY(lock_) = 0;
  size_t peak_live_bytes_ ABSL_GUARDED_BY(lock_) = 0;
  Ref<tandem::internal::AllocatorImpl> graph_pool_ ABSL_GUARDED_BY(lock_);

  // One reference stands for all live blocks, which spares each two atomic
  // updates.
  size_t live_blocks_ ABSL_GUARDED_BY(lock_) = 0;
  Ref<Cache> self_ ABSL_GUARDED_BY(lock_);

  Exporter exporter_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_CACHE_CACHE_H_
