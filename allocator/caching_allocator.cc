#include "tandem/allocator/caching_allocator.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <utility>
#include <vector>

#include "tandem/allocator/arena.h"
#include "tandem/allocator/host_backing.h"
#include "tandem/core/deadline.h"
#include "tandem/core/mutex.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

// A Trace while it is being recorded.
struct Recording {
  void Add(TraceEvent event) {
    event.microseconds = absl::ToInt64Microseconds(since_start.Elapsed());
    if (trace.events.size() < max_events) {
      trace.events.push_back(event);
    } else {
      ++trace.dropped_events;
    }
  }

  size_t max_events;
  Stopwatch since_start;
  Trace trace;
};

thread_local bool in_pressure_callback = false;

}  // namespace

class CachingAllocator::Impl final : public AllocatorImpl {
 public:
  Impl(const Device& device, const Options& options)
      : AllocatorImpl(device),
        base_(options.backing->layout().base),
        max_request_(
            std::min(options.backing->layout().capacity, *options.limit_bytes)),
        alignment_(options.alignment),
        reclaim_timeout_(options.reclaim_timeout),
        on_pressure_(options.on_pressure),
        arena_(options.backing, *options.limit_bytes) {}

  absl::StatusOr<Storage> Allocate(size_t bytes,
                                   const Stream& stream) override {
    std::vector<Event> waits;
    Block* block = TakeBlock(bytes, stream, waits);
    if (block == nullptr) {
      TANDEM_ASSIGN_OR_RETURN(block,
                              TakeBlockUnderPressure(bytes, stream, waits));
    }
    for (const Event& event : waits) event.WaitOn(stream);
    return Storage(DataOf(block->range), bytes, block->Open(*this, stream));
  }

  Stats stats() {
    const MutexLock lock(mutex_);
    const PageTable& pages = arena_.pages();
    return {live_bytes_, peak_live_bytes_, pages.committed_bytes(),
            pages.peak_committed_bytes(), pages.backing_calls()};
  }

  void Trim() {
    const MutexLock lock(mutex_);
    arena_.Trim(0);
  }

  void StartTrace(size_t max_events) {
    const MutexLock lock(mutex_);
    std::vector<TraceEvent> live;
    for (const Block& block : blocks_) {
      if (block.id != 0) live.push_back(EventFor(block, /*is_free=*/false));
    }
    std::ranges::sort(live, {}, &TraceEvent::id);
    recording_ = Recording{max_events};
    for (const TraceEvent& event : live) recording_->Add(event);
  }

  Trace StopTrace() {
    const MutexLock lock(mutex_);
    if (!recording_) return {};
    return std::move(std::exchange(recording_, std::nullopt)->trace);
  }

  Snapshot TakeSnapshot() {
    std::vector<Snapshot::Segment> runs;
    std::vector<Snapshot::Block> taken;
    const auto base = reinterpret_cast<uintptr_t>(base_);
    const MutexLock lock(mutex_);
    arena_.pages().ForEachCommittedRun([&](size_t begin, size_t end) {
      runs.push_back({base + begin, end - begin});
    });
    arena_.ForEachParked([&](const Arena::Range& range) {
      taken.push_back(
          {base + range.offset(), range.size(), 0, Snapshot::State::kPending});
    });
    for (const Block& block : blocks_) {
      if (block.id == 0 || block.range == nullptr) continue;
      taken.push_back({base + block.range->offset(), block.range->size(),
                       block.bytes, Snapshot::State::kLive});
    }
    return {Snapshot::Arrange(std::move(runs), std::move(taken)),
            recording_ ? recording_->trace : Trace()};
  }

 private:
  // The owner behind each Storage. These are recycled, so a cached allocation
  // makes no heap call.
  class Block final : public StorageOwner {
   public:
    Ref<StorageOwner> Open(Impl& allocator, const Stream& stream) {
      allocator_ = Ref<Impl>::Share(&allocator);
      if (!stream.is_cpu()) set_stream(stream);
      return Ref<StorageOwner>::Adopt(this);
    }

    AllocatorImpl* allocator() const override { return allocator_.get(); }

    Arena::Range* range = nullptr;  // Null if no bytes were asked for.
    size_t bytes = 0;
    uint64_t id = 0;  // Zero while it is spare.
    uint64_t stream_id = 0;
    Block* next_spare = nullptr;

   private:
    void Destroy() override {
      // Dropping this may destroy the allocator, and this block with it.
      const Ref<Impl> allocator = std::move(allocator_);
      PendingUses uses;
      if (HasUses()) {
        ConsumeUses([&](const Stream& user) {
          uses.push_back({user.id(), user.Record()});
        });
      }
      allocator->Free(*this, uses);
    }

    Ref<Impl> allocator_;
  };

  std::byte* DataOf(const Arena::Range* range) const {
    return range == nullptr ? nullptr : base_ + range->offset();
  }

  TraceEvent EventFor(const Block& block, bool is_free) const {
    return {is_free, block.id, block.bytes, block.stream_id,
            reinterpret_cast<uintptr_t>(DataOf(block.range))};
  }

  Block* TakeBlock(size_t bytes, const Stream& stream,
                   std::vector<Event>& waits) {
    if (bytes > max_request_) return nullptr;
    const MutexLock lock(mutex_);
    Arena::Range* range = nullptr;
    if (bytes > 0) {
      range = arena_.Take(RoundUp(bytes, alignment_), stream.id(), waits);
      if (range == nullptr) return nullptr;
    }
    Block* block =
        spare_blocks_ == nullptr
            ? &blocks_.emplace_back()
            : std::exchange(spare_blocks_, spare_blocks_->next_spare);
    block->range = range;
    block->bytes = bytes;
    block->id = ++last_id_;
    block->stream_id = stream.id();
    if (recording_) recording_->Add(EventFor(*block, /*is_free=*/false));
    live_bytes_ += bytes;
    peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
    return block;
  }

  // The slow end of the reclaim sequence, which runs without the lock and
  // searches again after each step. Waiting comes before the callback, since it
  // costs the program nothing that it had cached.
  absl::StatusOr<Block*> TakeBlockUnderPressure(size_t bytes,
                                                const Stream& stream,
                                                std::vector<Event>& waits) {
    const Deadline deadline = Deadline::After(reclaim_timeout_);
    if (Block* block = TakeBlockAfterWaiting(bytes, stream, waits, deadline)) {
      return block;
    }
    absl::Status relief;
    if (on_pressure_ && bytes <= max_request_ && !in_pressure_callback) {
      in_pressure_callback = true;
      relief = CatchExceptions([&] {
        on_pressure_(bytes);
        return absl::OkStatus();
      });
      in_pressure_callback = false;
      if (Block* block =
              TakeBlockAfterWaiting(bytes, stream, waits, deadline)) {
        return block;
      }
    }
    const MutexLock lock(mutex_);
    return ResourceExhausted(
        "out of memory on %s: cannot allocate %d bytes; %s%s%s",
        stream.device().name(), bytes, arena_.DescribeShortage(live_bytes_),
        relief.ok() ? "" : "; the pressure callback failed: ",
        relief.message());
  }

  // Waits for one pending use after another, until the request fits.
  Block* TakeBlockAfterWaiting(size_t bytes, const Stream& stream,
                               std::vector<Event>& waits, Deadline deadline) {
    std::vector<Event> pending;
    if (bytes <= max_request_) {
      const MutexLock lock(mutex_);
      pending = arena_.PendingEvents();
    }
    // A stalled stream must not hide the progress of another, so no single wait
    // is long.
    constexpr absl::Duration kSlice = absl::Milliseconds(10);
    while (true) {
      std::erase_if(pending,
                    [](const Event& event) { return event.IsReady(); });
      if (Block* block = TakeBlock(bytes, stream, waits)) return block;
      if (pending.empty() || deadline.Expired()) return nullptr;
      pending.front().WaitFor(std::min(kSlice, deadline.Remaining()));
    }
  }

  void Free(Block& block, PendingUses& uses) {
    const MutexLock lock(mutex_);
    if (recording_) recording_->Add(EventFor(block, /*is_free=*/true));
    block.id = 0;
    if (block.range != nullptr && uses.empty()) {
      arena_.Free(block.range);
    } else if (block.range != nullptr) {
      arena_.Free(block.range, block.stream_id, std::move(uses));
    }
    live_bytes_ -= block.bytes;
    block.next_spare = std::exchange(spare_blocks_, &block);
  }

  std::byte* const base_;
  const size_t max_request_;
  const size_t alignment_;
  const absl::Duration reclaim_timeout_;
  const std::function<void(size_t)> on_pressure_;

  Mutex mutex_;
  Arena arena_ ABSL_GUARDED_BY(mutex_);
  std::deque<Block> blocks_ ABSL_GUARDED_BY(mutex_);
  Block* spare_blocks_ ABSL_GUARDED_BY(mutex_) = nullptr;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Recording> recording_ ABSL_GUARDED_BY(mutex_);
  size_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t peak_live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

absl::StatusOr<CachingAllocator> CachingAllocator::Create(const Device& device,
                                                          Options options) {
  if (!std::has_single_bit(options.alignment) ||
      options.alignment < Ranges::kMinSize || options.alignment > 4096) {
    return InvalidArgument(
        "CachingAllocator: alignment must be a power of two from 64 to 4096, "
        "not %d",
        options.alignment);
  }
  if (!options.limit_bytes) options.limit_bytes = PhysicalMemoryBytes();
  if (options.backing == nullptr) {
    // Spare addresses let a request succeed however scattered the live blocks
    // are: it goes to the end, and pages come back from the middle.
    constexpr size_t kMinAddresses = size_t{1} << 30;
    const size_t usable = std::min(*options.limit_bytes, PhysicalMemoryBytes());
    TANDEM_ASSIGN_OR_RETURN(
        options.backing,
        NewPrivateBacking(
            std::min(std::max(2 * usable, kMinAddresses), AddressBudget())));
  }
  const Backing::Layout layout = options.backing->layout();
  if (!std::has_single_bit(layout.page_size) ||
      layout.capacity % layout.page_size != 0) {
    return InvalidArgument(
        "CachingAllocator: the backing's page size, %d, must be a power of two "
        "that divides its capacity, %d",
        layout.page_size, layout.capacity);
  }
  return CachingAllocator(MakeRef<Impl>(device, options));
}

Stats CachingAllocator::stats() const { return state().stats(); }

void CachingAllocator::Trim() const { state().Trim(); }

void CachingAllocator::StartTrace(size_t max_events) const {
  state().StartTrace(max_events);
}

Trace CachingAllocator::StopTrace() const { return state().StopTrace(); }

Snapshot CachingAllocator::TakeSnapshot() const {
  return state().TakeSnapshot();
}

CachingAllocator::Impl& CachingAllocator::state() const {
  return *static_cast<Impl*>(impl());
}

}  // namespace tandem::allocator
