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

// Returns how many more bytes of addresses there are than the limit allows
// memory for.
size_t SpareBytes(const PagedBacking::Layout& layout, size_t limit_bytes) {
  return layout.capacity - std::min(layout.capacity, limit_bytes);
}

// Returns the size of the zone for small blocks: a quarter of the addresses
// beyond the limit, and at most 64 GiB. Using only those addresses ensures that
// the largest possible block still fits in the main zone.
size_t SmallZoneBytes(const PagedBacking::Layout& layout, size_t limit_bytes) {
  constexpr size_t kMaxBytes = size_t{64} << 30;
  const size_t spare = SpareBytes(layout, limit_bytes);
  return std::min(spare / 4, kMaxBytes) / layout.page_size * layout.page_size;
}

// Takes the `size` bytes at `begin`, which must lie within `free_range`. If
// bytes are left after them, `free_range` describes those.
Ranges::Range* TakeAt(const Ranges::Range& free_range, uintptr_t begin,
                      size_t size) {
  // A range is always taken from its start, so take the bytes before `begin`
  // for a moment.
  const size_t skipped = begin - free_range.offset();
  Ranges::Range* filler = skipped > 0 ? free_range.Take(skipped) : nullptr;
  Ranges::Range* range = free_range.Take(size);
  if (filler != nullptr) filler->Free();
  return range;
}

// The small zone is the start of the backing's addresses, and the main zone is
// the rest. Every page under a block that has been handed out is committed; a
// free range may have any mix of committed and uncommitted pages.
//
// A hole is a free range between blocks. When a request is about to raise the
// peak of reserved memory, the large holes, which it could not use, are
// retired: their pages are released, and their addresses are kept taken.
// Otherwise the size classes, which know nothing of pages, would choose those
// addresses over cached memory and commit them again. Only Grow uses retired
// addresses, and a trim makes them ordinary free ranges again.
class PagedSpace final : public Space {
 public:
  PagedSpace(std::shared_ptr<PagedBacking> backing,
             const PagedBacking::Layout& layout, size_t limit_bytes,
             SpinLock& lock)
      : Space(limit_bytes, layout.page_size, lock),
        backing_(std::move(backing)),
        base_(reinterpret_cast<uintptr_t>(layout.base)),
        end_(base_ + layout.capacity),
        retires_holes_(SpareBytes(layout, limit_bytes) >= limit_bytes / 2),
        min_bytes_for_small_zone_(kMinPagesForSmallZone * layout.page_size),
        small_zone_(base_, base_ + SmallZoneBytes(layout, limit_bytes)),
        main_zone_(base_ + SmallZoneBytes(layout, limit_bytes), end_),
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
    Range* preferred = TakeFromZoneOrRetired(size);
    if (preferred != nullptr && retires_holes_) {
      RetireHolesAtNewPeak(*preferred, trim);
    }
    absl::StatusOr<Range*> range = CommitOrFree(preferred, trim);
    if (range.ok() && *range != nullptr) return range;
    FreeRetired();
    return CommitOrFree(TakeCheapest(size), trim);
  }

  void Trim(size_t keep_bytes, const StreamOrder& order) override {
    FreeRetired();
    // Mark the pages as uncommitted before the lock is released, so that no
    // other thread takes them as cached memory meanwhile.
    std::vector<PageTable::Run> to_release;
    ForEachFree([&](const Range& range) {
      if (reserved_bytes() <= keep_bytes) return false;
      order.ForEachUnused(range.offset(), range.end(),
                          [&](uintptr_t begin, uintptr_t end) {
                            for (const PageTable::Run& run :
                                 pages_.CommittedRunsWithin(begin, end)) {
                              if (run.bytes < min_run_to_trim_) continue;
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

  // A hole is large if it holds this much memory, and this fraction of the
  // peak. Less is not worth a call to the backing.
  static constexpr size_t kMinHoleBytes = size_t{16} << 20;
  static constexpr size_t kMinHoleDivisor = 128;

  // The watermark rises by at least this fraction each time it is crossed, and
  // never falls. A steady workload therefore stops crossing it, and so stops
  // calling the backing.
  static constexpr size_t kWatermarkDivisor = 32;

  // Takes `size` bytes from the zone that suits that size, whether or not they
  // are committed. Returns null if there are no addresses for them.
  Range* TakeFromZone(size_t size) {
    const bool segregate =
        size <= kMaxSmallBytes && reserved_bytes() >= min_bytes_for_small_zone_;
    Range* range = segregate ? small_zone_.Take(size) : nullptr;
    return range != nullptr ? range : main_zone_.Take(size);
  }

  // As TakeFromZone, but a large block may also take retired addresses.
  Range* TakeFromZoneOrRetired(size_t size) {
    if (size <= kMaxSmallBytes || retired_.empty()) return TakeFromZone(size);
    FreeRetired();
    Range* range = TakeFromZone(size);
    RetireUncommittedPages();
    return range;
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
    uintptr_t cheapest_begin = 0;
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
        cheapest_begin = begin;
        least_missing = missing;
      }
      return least_missing > 0;
    });
    if (cheapest == nullptr) return nullptr;
    return TakeAt(*cheapest, cheapest_begin, size);
  }

  // Returns the holes of the main zone that are at least a page long.
  std::vector<const Range*> Holes() const {
    std::vector<const Range*> holes;
    main_zone_.ForEachFree([&](const Range& range) {
      if (range.size() >= unit() && range.end() != end_) {
        holes.push_back(&range);
      }
      return true;
    });
    return holes;
  }

  // Retires the large holes if committing the taken `range` would raise the
  // reserved memory above the watermark, and then raises the watermark.
  void RetireHolesAtNewPeak(const Range& range, Trimmer trim) {
    const size_t missing = pages_.MissingBytes(range.offset(), range.end());
    const size_t peak = reserved_bytes() + missing;
    // Beyond the limit, MakeRoom trims anyway.
    if (peak <= watermark_ || peak > limit_bytes()) return;
    RetireHoles(std::max(kMinHoleBytes, peak / kMinHoleDivisor), trim);
    watermark_ = std::max(watermark_, reserved_bytes() + missing);
    watermark_ += watermark_ / kWatermarkDivisor;
  }

  // Retires the holes that have `large_bytes` of adjacent committed pages.
  void RetireHoles(size_t large_bytes, Trimmer trim) {
    bool found_large = false;
    for (const Range* hole : Holes()) {
      for (const PageTable::Run& run :
           pages_.CommittedRunsWithin(hole->offset(), hole->end())) {
        found_large |= run.bytes >= large_bytes;
      }
    }
    if (!found_large) return;

    // Release through `trim`, which knows what the streams still use.
    min_run_to_trim_ = large_bytes;
    trim(0);
    min_run_to_trim_ = 0;
    RetireUncommittedPages();
  }

  // Takes the uncommitted pages of every hole, and adds them to `retired_`.
  void RetireUncommittedPages() {
    for (const Range* hole : Holes()) {
      const uintptr_t begin = hole->offset();
      const uintptr_t end = hole->end();
      for (const PageTable::Run& run : pages_.MissingRuns(begin, end)) {
        // A run overhangs the hole where the range that is being committed
        // shares a page with it.
        const uintptr_t run_begin = std::max(run.begin, begin);
        const uintptr_t run_end = std::min(run.begin + run.bytes, end);
        retired_.push_back(TakeAt(*hole, run_begin, run_end - run_begin));
      }
    }
  }

  void FreeRetired() {
    for (Range* range : retired_) range->Free();
    retired_.clear();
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
  const uintptr_t end_;
  // Retiring holes spreads the blocks out, so it needs addresses to spare.
  const bool retires_holes_;
  // kMinPagesForSmallZone, in bytes.
  const size_t min_bytes_for_small_zone_;
  Ranges small_zone_;
  Ranges main_zone_;
  PageTable pages_;
  // Taken ranges of the main zone that belong to no block.
  std::vector<Range*> retired_;
  // Holes are examined when the reserved memory is about to exceed this.
  size_t watermark_ = 0;
  // Trim keeps shorter runs of pages. Zero except while holes are retired.
  size_t min_run_to_trim_ = 0;
};

}  // namespace

std::unique_ptr<Space> NewPagedSpace(std::shared_ptr<PagedBacking> backing,
                                     size_t limit_bytes, SpinLock& lock) {
  const PagedBacking::Layout layout = backing->layout();
  return std::make_unique<PagedSpace>(std::move(backing), layout, limit_bytes,
                                      lock);
}

}  // namespace tandem::allocator
