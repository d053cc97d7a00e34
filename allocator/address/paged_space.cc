// Implements Space (space.h) over a PagedBacking: one fixed range of addresses,
// whose pages are committed when a block needs them and released by trimming.

#include <algorithm>
#include <utility>
#include <vector>

#include "tandem/allocator/address/page_table.h"
#include "tandem/allocator/address/space.h"
#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

// Returns the size of the zone for small blocks: a quarter of the addresses
// beyond the limit, and at most 64 GiB. Using only those addresses ensures that
// the largest possible block still fits in the main zone.
size_t SmallZoneBytes(const PagedBacking::Layout& layout, size_t limit_bytes) {
  constexpr size_t kMaxBytes = size_t{64} << 30;
  const size_t spare = layout.capacity - std::min(layout.capacity, limit_bytes);
  return std::min(spare / 4, kMaxBytes) / layout.page_size * layout.page_size;
}

// The small zone is the start of the backing's addresses, and the main zone is
// the rest. Every page under a block that has been handed out is committed; a
// free range may have any mix of committed and uncommitted pages.
class PagedSpace final : public Space {
 public:
  PagedSpace(std::shared_ptr<PagedBacking> backing,
             const PagedBacking::Layout& layout, size_t limit_bytes,
             SpinLock& lock)
      : Space(limit_bytes, layout.page_size, lock),
        backing_(std::move(backing)),
        base_(reinterpret_cast<uintptr_t>(layout.base)),
        min_bytes_for_small_zone_(kMinPagesForSmallZone * layout.page_size),
        small_zone_(base_, base_ + SmallZoneBytes(layout, limit_bytes)),
        main_zone_(base_ + SmallZoneBytes(layout, limit_bytes),
                   base_ + layout.capacity),
        pages_(base_, layout.page_size) {}

  Range* TakeCached(size_t size) override {
    Range* range = TakeFromZone(size);
    if (range == nullptr ||
        pages_.MissingBytes(range->offset(), range->end()) == 0) {
      return range;
    }
    range->Free();
    return nullptr;
  }

  absl::StatusOr<Range*> Grow(size_t size, Trimmer trim) override {
    // Try the position that the size classes choose, and then the one that
    // needs the least new memory.
    absl::StatusOr<Range*> range = CommitOrFree(TakeFromZone(size), trim);
    if (range.ok() && *range != nullptr) return range;
    return CommitOrFree(TakeCheapest(size), trim);
  }

  void Trim(size_t keep_bytes, const StreamOrder& order) override {
    // Mark the pages as uncommitted before the lock is released, so that no
    // other thread takes them as cached memory meanwhile.
    std::vector<PageTable::Run> to_release;
    ForEachFree([&](const Range& range) {
      if (reserved_bytes() <= keep_bytes) return false;
      order.ForEachUnused(range.offset(), range.end(),
                          [&](uintptr_t begin, uintptr_t end) {
                            for (const PageTable::Run& run :
                                 pages_.CommittedRunsWithin(begin, end)) {
                              pages_.SetCommitted(run, /*committed=*/false);
                              CountReturned(run.bytes);
                              to_release.push_back(run);
                            }
                          });
      return true;
    });
    WithoutLock([&] {
      for (const PageTable::Run& run : to_release) {
        backing_->Release(run.begin - base_, run.bytes);
      }
    });
  }

  size_t LargestFreeRun() const override {
    size_t largest = 0;
    ForEachFree([&](const Range& range) {
      // A free range counts only as far as the limit allows committing it.
      const size_t missing = pages_.MissingBytes(range.offset(), range.end());
      const size_t beyond_limit =
          std::min(missing - std::min(missing, headroom_bytes()), range.size());
      largest = std::max(largest, range.size() - beyond_limit);
      return true;
    });
    return largest;
  }

  void ForEachBackedRun(RunVisitor visit) const override {
    for (const PageTable::Run& run :
         pages_.CommittedRunsWithin(base_, UINTPTR_MAX)) {
      visit(run.begin, run.begin + run.bytes);
    }
  }

 private:
  // Small blocks use the main zone until this many pages are reserved. A second
  // zone wastes up to one page, which matters little from then on.
  static constexpr size_t kMinPagesForSmallZone = 32;

  // Takes `size` bytes from the zone that suits that size, whether or not they
  // are committed. Returns null if there are no addresses for them.
  Range* TakeFromZone(size_t size) {
    const bool segregate =
        size <= kMaxSmallBytes && reserved_bytes() >= min_bytes_for_small_zone_;
    Range* range = segregate ? small_zone_.Take(size) : nullptr;
    return range != nullptr ? range : main_zone_.Take(size);
  }

  // Calls `visit` for the free ranges of both zones, from the highest address
  // to the lowest, until it returns false.
  void ForEachFree(absl::FunctionRef<bool(const Range&)> visit) const {
    bool keep_visiting = true;
    main_zone_.ForEachFree(
        [&](const Range& range) { return keep_visiting = visit(range); });
    if (keep_visiting) small_zone_.ForEachFree(visit);
  }

  // Takes `size` bytes at the position that needs the least new memory. Returns
  // null if no free range is large enough.
  //
  // Size classes can miss a hole that fits, and know nothing of pages. So this
  // last resort examines both ends of every free range, since an end may share
  // a committed page with a live block.
  Range* TakeCheapest(size_t size) {
    const Range* cheapest = nullptr;
    size_t skipped = 0;
    size_t least_missing = SIZE_MAX;
    ForEachFree([&](const Range& range) {
      if (range.size() < size) return true;
      for (const size_t begin : {range.offset(), range.end() - size}) {
        const size_t missing = pages_.MissingBytes(begin, begin + size);
        // Use the far end of a range only if that saves memory, because the
        // page table grows with the highest address in use.
        const bool is_uncommitted_end =
            begin != range.offset() && missing >= size;
        if (is_uncommitted_end || missing >= least_missing) continue;
        cheapest = &range;
        skipped = begin - range.offset();
        least_missing = missing;
      }
      return least_missing > 0;
    });
    if (cheapest == nullptr) return nullptr;
    // A range is always taken from its start. To reach the far end, take the
    // bytes before it for a moment.
    Range* filler = skipped > 0 ? cheapest->Take(skipped) : nullptr;
    Range* range = cheapest->Take(size);
    if (filler != nullptr) filler->Free();
    return range;
  }

  // Commits the pages under the taken `range`, and returns it. On failure,
  // frees the range, and returns null if the limit was in the way or else the
  // backing's error. Returns null if `range` is null.
  //
  // Trimming spares the range's pages, since the range is already taken.
  absl::StatusOr<Range*> CommitOrFree(Range* range, Trimmer trim) {
    if (range == nullptr) return range;
    absl::Status status;
    if (MakeRoom(pages_.MissingBytes(range->offset(), range->end()), trim)) {
      status = Commit(*range);
      if (status.ok()) return range;
      const size_t reserved_before = reserved_bytes();
      // The backing may have a limit of its own: return all unused memory, and
      // try again.
      trim(0);
      if (reserved_bytes() < reserved_before) status = Commit(*range);
      if (status.ok()) return range;
    }
    range->Free();
    TANDEM_RETURN_IF_ERROR(status);
    return nullptr;
  }

  // Commits the missing pages under `range`, releasing the lock for each call
  // to the backing. After an error, the pages committed so far stay committed.
  absl::Status Commit(const Range& range) {
    for (const PageTable::Run& run :
         pages_.MissingRuns(range.offset(), range.end())) {
      TANDEM_RETURN_IF_ERROR(WithoutLock([&] {
        return CatchExceptions(
            [&] { return backing_->Commit(run.begin - base_, run.bytes); });
      }));
      pages_.SetCommitted(run, /*committed=*/true);
      CountTaken(run.bytes);
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<PagedBacking> backing_;
  const uintptr_t base_;
  // kMinPagesForSmallZone, in bytes.
  const size_t min_bytes_for_small_zone_;
  Ranges small_zone_;
  Ranges main_zone_;
  PageTable pages_;
};

}  // namespace

std::unique_ptr<Space> NewPagedSpace(std::shared_ptr<PagedBacking> backing,
                                     size_t limit_bytes, SpinLock& lock) {
  const PagedBacking::Layout layout = backing->layout();
  return std::make_unique<PagedSpace>(std::move(backing), layout, limit_bytes,
                                      lock);
}

}  // namespace tandem::allocator
