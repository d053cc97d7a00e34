#include "tandem/allocator/cache/cache.h"

#include <algorithm>
#include <utility>

#include "tandem/allocator/trace/fill_segments.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/future.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

using ::tandem::internal::HostFunctionScope;
using ::tandem::internal::RunUserCode;

// Non-null only while this thread runs a pressure callback. Points to the bytes
// that the callback has freed, less those that it has allocated, in any
// allocator.
thread_local int64_t* bytes_freed_by_callback = nullptr;

// Returns the Space that suits the kind of `options.backing`.
std::unique_ptr<Space> NewSpace(const Options& options, SpinLock& lock) {
  if (auto paged = std::dynamic_pointer_cast<PagedBacking>(options.backing)) {
    return NewPagedSpace(std::move(paged), *options.limit_bytes, lock);
  }
  return NewSegmentedSpace(
      std::static_pointer_cast<SegmentBacking>(options.backing),
      *options.limit_bytes, *options.alignment, lock);
}

}  // namespace

Cache::Cache(const Device& device, const Options& options)
    : tandem::internal::AllocatorImpl(
          options.memory == MemoryKind::kPinned ? Device::Cpu() : device),
      calls_driver_(device.kind() == DeviceKind::kCuda),
      default_stream_id_(device.default_stream().id()),
      max_request_bytes_(*options.limit_bytes),
      alignment_(*options.alignment),
      reclaim_timeout_(options.reclaim_timeout),
      on_pressure_(options.on_pressure),
      for_graphs_(options.for_graphs),
      allocator_for_results_(options.allocator_for_results),
      needs_no_checks_(!calls_driver_ && !options.check_streams &&
                       !for_graphs_),
      works_in_child_(!calls_driver_ && !options.check_streams &&
                      options.backing->is_copied_by_fork()),
      checker_(options.check_streams ? std::make_shared<StreamChecker>(device)
                                     : nullptr),
      arena_(NewSpace(options, lock_), /*keeps_memory=*/options.for_graphs),
      exporter_(*options.backing) {
  if (works_in_child_) backing_mutex_across_fork_.emplace(backing_mutex_);
}

[[gnu::always_inline]] inline Cache::Block* Cache::NewBlock(
    Arena::Range* range, size_t bytes, uint64_t stream_id) {
  Block* block = spare_blocks_ == nullptr
                     ? &blocks_.emplace_back(*this)
                     : std::exchange(spare_blocks_, spare_blocks_->next_spare);
  block->range = range;
  block->bytes = bytes;
  block->id = ++last_id_;
  block->stream_id = stream_id;
  if (recording_) recording_->Add(EventFor(*block, /*is_free=*/false));
  if (bytes_freed_by_callback != nullptr) {
    *bytes_freed_by_callback -= static_cast<int64_t>(bytes);
  }
  live_bytes_ += bytes;
  peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
  if (live_blocks_++ == 0) self_ = Ref<Cache>::Share(this);
  return block;
}

[[gnu::always_inline]] inline Ref<Cache> Cache::Recycle(Block& block) {
  if (recording_) recording_->Add(EventFor(block, /*is_free=*/true));
  block.id = 0;
  live_bytes_ -= block.bytes;
  if (bytes_freed_by_callback != nullptr) {
    *bytes_freed_by_callback += static_cast<int64_t>(block.bytes);
  }
  block.next_spare = std::exchange(spare_blocks_, &block);
  return --live_blocks_ == 0 ? std::move(self_) : nullptr;
}

inline Cache::Block* Cache::TakeCached(Request& request) {
  if (request.bytes > max_request_bytes_) return nullptr;
  const SpinLockHolder holder(lock_);
  Arena::Range* range = nullptr;
  if (request.bytes > 0) {
    range = arena_.TakeCached(RoundUp(request.bytes, alignment_),
                              /*can_wait=*/request.stream_id != 0);
    if (range == nullptr) return nullptr;
    arena_.AcquireForStream(*range, request.stream_id, request.waits);
  }
  return NewBlock(range, request.bytes, request.stream_id);
}

absl::StatusOr<Storage> Cache::Allocate(size_t bytes, const Stream& stream) {
  // The common case on a CPU: nothing to check or to wait for.
  if (stream.is_cpu() && needs_no_checks_ && !belongs_to_parent() &&
      bytes > 0 && bytes <= max_request_bytes_) {
    const SpinLockHolder holder(lock_);
    if (Arena::Range* range = arena_.TakeIdle(RoundUp(bytes, alignment_))) {
      return NewBlock(range, bytes, /*stream_id=*/0)->MakeStorage(stream);
    }
  }
  return AllocateInSteps(bytes, stream);
}

absl::StatusOr<Storage> Cache::AllocateInSteps(size_t bytes,
                                               const Stream& stream) {
  if (belongs_to_parent()) return ForkStamp::Error("the allocator's memory");
  if (calls_driver_ && HostFunctionScope::active()) {
    return FailedPrecondition(
        "Allocate: a host function on a GPU may not call it");
  }
  // A graph uses its addresses each time it runs, long after the blocks have
  // been freed. So captured and ordinary work never share a cache.
  const bool is_capturing =
      stream.id() != default_stream_id_ && stream.IsCapturing();
  if (is_capturing != for_graphs_) return AllocateFromGraphPool(bytes, stream);
  if (checker_) TANDEM_RETURN_IF_ERROR(checker_->first_error());
  Request request = {bytes, stream.id()};
  Block* block = nullptr;
  do {
    block = TakeCached(request);
    if (block == nullptr) {
      TANDEM_ASSIGN_OR_RETURN(block, TakeByReclaiming(request));
    }
  } while (!request.waits.empty() &&
           !OrderOrWithhold(*block, std::exchange(request.waits, {}), stream));
  if (checker_) StreamChecker::MarkAllocated(block->data(), bytes);
  return block->MakeStorage(stream);
}

bool Cache::OrderOrWithhold(Block& block, const std::vector<Event>& waits,
                            const Stream& stream) {
  PendingUses uses;
  for (const Event& event : waits) {
    if (stream.is_cpu() || for_graphs_) {
      event.WaitOn(stream);  // Blocks the host, if need be.
    } else if (!tandem::internal::TryWaitOn(event, stream)) {
      uses.push_back({/*stream_id=*/0, event, /*awaitable=*/false});
    }
  }
  if (uses.empty()) return true;
  // The order of `stream` now stands in for the block's other uses.
  uses.push_back({stream.id(), stream.Record()});
  const SpinLockHolder holder(lock_);
  Recycle(block);  // The caller's handle keeps the cache alive.
  arena_.Free(block.range, stream.id(), std::move(uses));
  return false;
}

absl::StatusOr<Storage> Cache::AllocateFromGraphPool(size_t bytes,
                                                     const Stream& stream) {
  if (for_graphs_) {
    return FailedPrecondition(
        "Allocate: this is a pool for graphs, and the stream is not capturing "
        "one");
  }
  Ref<tandem::internal::AllocatorImpl> pool;
  {
    const SpinLockHolder holder(lock_);
    pool = graph_pool_;
  }
  if (pool) return pool->Allocate(bytes, stream);
  return FailedPrecondition(
      "Allocate: the stream is capturing a graph, which needs a private pool; "
      "see RouteCaptures");
}

Cache::Block* Cache::TakeByGrowing(Request& request) {
  if (request.bytes > max_request_bytes_) return nullptr;
  const MutexLock backing_lock(backing_mutex_);
  const SpinLockHolder holder(lock_);
  Arena::Range* range = arena_.Grow(RoundUp(request.bytes, alignment_));
  if (range == nullptr) return nullptr;
  arena_.AcquireForStream(*range, request.stream_id, request.waits);
  return NewBlock(range, request.bytes, request.stream_id);
}

Cache::Block* Cache::TakeAfterWaiting(Request& request) {
  if (request.bytes > max_request_bytes_) return nullptr;
  const Deadline deadline = Deadline::After(reclaim_timeout_);
  // Wait for one event at a time, and only briefly, so that a stalled stream
  // does not hide the progress of another.
  constexpr absl::Duration kMaxSingleWait = absl::Milliseconds(10);
  std::vector<Event> pending;
  // How many blocks had been freed at the previous iteration.
  std::optional<uint64_t> frees_seen;
  while (true) {
    // Whether more memory may have become available since the last try.
    bool changed = false;
    {
      const SpinLockHolder holder(lock_);
      const uint64_t frees = last_id_ - live_blocks_;
      // Collect the pending uses on the first iteration. Other threads may go
      // on freeing blocks for ever, so collect theirs too only if the reserved
      // memory that is not live could hold the request.
      if (!frees_seen ||
          (frees != *frees_seen &&
           arena_.space().reserved_bytes() - live_bytes_ >= request.bytes)) {
        pending = arena_.PendingEvents();
        changed = true;
      }
      frees_seen = frees;
    }
    changed |= std::erase_if(pending, std::mem_fn(&Event::IsReady)) > 0;
    // A graph pool does not wait: captured work cannot finish while the capture
    // goes on.
    const bool is_last_try = for_graphs_ || deadline.Expired();
    if (Block* block = TakeCached(request)) return block;
    // A failed attempt to grow is slow, and empties the cache, so make one only
    // if something has changed, or as the last try.
    if (changed || is_last_try) {
      if (Block* block = TakeByGrowing(request)) return block;
    }
    if (is_last_try || (pending.empty() && !changed)) return nullptr;
    if (!pending.empty()) {
      pending.front().WaitFor(std::min(kMaxSingleWait, deadline.Remaining()));
    }
  }
}

absl::StatusOr<Cache::Block*> Cache::TakeByReclaiming(Request& request) {
  // Growing may trim, which keeps the memory whose events are pending.
  if (calls_driver_) AwaitLazyEvents();
  if (Block* block = TakeByGrowing(request)) return block;
  // Wait before calling the callback, since waiting costs the program nothing
  // that it had cached.
  if (Block* block = TakeAfterWaiting(request)) return block;
  absl::Status callback_status;
  // A request that a pressure callback makes does not call one again.
  bool call_callback = on_pressure_ && request.bytes <= max_request_bytes_ &&
                       bytes_freed_by_callback == nullptr;
  while (call_callback) {
    int64_t freed_bytes = 0;
    bytes_freed_by_callback = &freed_bytes;
    callback_status = CatchExceptions([&] {
      on_pressure_(request.bytes);
      return absl::OkStatus();
    });
    bytes_freed_by_callback = nullptr;
    if (Block* block = TakeAfterWaiting(request)) return block;
    call_callback = freed_bytes > 0 && callback_status.ok();
  }
  const SpinLockHolder holder(lock_);
  // An internal error, such as a failed device, is not a lack of memory.
  if (const absl::Status& error = arena_.backing_error();
      request.bytes <= max_request_bytes_ && absl::IsInternal(error)) {
    return Annotate(error,
                    absl::StrFormat("cannot allocate %d bytes", request.bytes));
  }
  return ResourceExhausted(
      "out of memory on %s: cannot allocate %d bytes; %s%s%s%s",
      default_stream().device().name(), request.bytes,
      arena_.DescribeShortage(live_bytes_),
      default_stream().device().has_host_memory() ? DescribeMemoryLimits() : "",
      callback_status.ok() ? "" : "; the pressure callback failed: ",
      callback_status.message());
}

void Cache::Block::Destroy() {
  if (cache_.belongs_to_parent()) return;
  // Freeing may call the GPU's driver, which a host function must not do, so
  // continue on another thread.
  if (HostFunctionScope::active()) return RunUserCode([this] { Destroy(); });
  // Declared first so that it is dropped after the lock is released: dropping
  // it may destroy the cache, and this block with it.
  Ref<Cache> cache_ref;
  if (!HasUses() && !cache_.checker_) {
    const SpinLockHolder holder(cache_.lock_);
    cache_ref = cache_.Recycle(*this);
    if (range != nullptr) cache_.arena_.FreeIdle(range);
    return;
  }
  PendingUses uses = RecordPendingUses();
  const SpinLockHolder holder(cache_.lock_);
  cache_ref = cache_.Recycle(*this);
  if (range != nullptr) cache_.arena_.Free(range, stream_id, std::move(uses));
}

PendingUses Cache::Block::RecordPendingUses() {
  PendingUses uses;
  // A block that only its own stream has used is usually taken by that stream
  // again, which needs no event. So the recording can wait.
  const bool is_lazy =
      !HasRecordedUses() && !cache_.for_graphs_ && !cache_.checker_;
  ConsumeUses([&](const Stream& user) {
    if (range == nullptr) return;
    if (is_lazy) {
      return uses.push_back({user.id(), user.impl()->RecordLazily()});
    }
    // Captured work cannot wait for ordinary work, nor the reverse.
    uses.push_back({user.id(), user.Record(),
                    /*awaitable=*/user.IsCapturing() == cache_.for_graphs_});
  });
  if (!cache_.checker_ || range == nullptr) return uses;
  return {{/*stream_id=*/0,
           cache_.checker_->Watch({data(), bytes, id, stream_id}, uses),
           /*awaitable=*/false}};
}

void Cache::set_graph_pool(Ref<tandem::internal::AllocatorImpl> pool) {
  const SpinLockHolder holder(lock_);
  std::swap(graph_pool_, pool);  // Drops the old pool after unlocking.
}

Stats Cache::stats() {
  const SpinLockHolder holder(lock_);
  const Space& space = arena_.space();
  return {live_bytes_, peak_live_bytes_, space.reserved_bytes(),
          space.peak_reserved_bytes(), space.backing_calls()};
}

void Cache::Trim() {
  if (belongs_to_parent()) return;
  // A host function must not call the GPU's driver, so trim on another thread.
  if (HostFunctionScope::active()) {
    return RunUserCode([self = Ref<Cache>::Share(this)] { self->Trim(); });
  }
  if (calls_driver_) AwaitLazyEvents();
  const MutexLock backing_lock(backing_mutex_);
  const SpinLockHolder holder(lock_);
  arena_.Trim(0);
}

void Cache::AwaitLazyEvents() {
  constexpr absl::Duration kMaxWait = absl::Microseconds(200);
  std::vector<Event> pending;
  {
    const SpinLockHolder holder(lock_);
    pending = arena_.PendingEvents();
  }
  std::erase_if(pending, std::mem_fn(&Event::IsReady));
  const Deadline deadline = Deadline::After(kMaxWait);
  for (const Event& event : pending) event.WaitFor(deadline.Remaining());
}

absl::Status Cache::CheckStreams() {
  if (!checker_) {
    return FailedPrecondition(
        "CheckStreams: the allocator was not made with check_streams");
  }
  TANDEM_RETURN_IF_ERROR(stamp_.Check("the allocator's stream checker"));
  std::vector<Event> pending;
  {
    const SpinLockHolder holder(lock_);
    pending = arena_.PendingEvents();
  }
  const bool ended = JoinAll(pending).WaitFor(reclaim_timeout_);
  TANDEM_RETURN_IF_ERROR(checker_->first_error());
  if (ended) return absl::OkStatus();
  return DeadlineExceeded("CheckStreams: a stream is still busy after %s",
                          absl::FormatDuration(reclaim_timeout_));
}

void Cache::Recording::Add(TraceEvent event) {
  event.microseconds = absl::ToInt64Microseconds(since_start.Elapsed());
  if (trace.events.size() < max_events) {
    trace.events.push_back(event);
  } else {
    ++trace.dropped_events;
  }
}

TraceEvent Cache::EventFor(const Block& block, bool is_free) {
  return {is_free, block.id, block.bytes, block.stream_id,
          reinterpret_cast<uintptr_t>(block.data())};
}

void Cache::StartTrace(size_t max_events) {
  const SpinLockHolder holder(lock_);
  std::vector<TraceEvent> live;
  for (const Block& block : blocks_) {
    if (block.id != 0) live.push_back(EventFor(block, /*is_free=*/false));
  }
  std::ranges::sort(live, {}, &TraceEvent::id);
  recording_ = Recording{max_events};
  for (const TraceEvent& event : live) recording_->Add(event);
}

Trace Cache::StopTrace() {
  const SpinLockHolder holder(lock_);
  if (!recording_) return {};
  return std::move(std::exchange(recording_, std::nullopt)->trace);
}

Snapshot Cache::TakeSnapshot() {
  std::vector<Snapshot::Segment> runs;
  std::vector<Snapshot::Block> taken;
  Trace trace;
  {
    const SpinLockHolder holder(lock_);
    arena_.space().ForEachBackedRun([&](uintptr_t begin, uintptr_t end) {
      runs.push_back({begin, end - begin});
    });
    arena_.ForEachDeferredFree([&](const Arena::Range& range) {
      taken.push_back(
          {range.offset(), range.size(), 0, Snapshot::State::kPending});
    });
    for (const Block& block : blocks_) {
      if (block.id == 0 || block.range == nullptr) continue;
      taken.push_back({block.range->offset(), block.range->size(), block.bytes,
                       Snapshot::State::kLive});
    }
    if (recording_) trace = recording_->trace;
  }
  return {FillSegments(std::move(runs), std::move(taken)), std::move(trace)};
}

}  // namespace tandem::allocator
