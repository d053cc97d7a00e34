// The Space over a PagedBacking: one range of addresses, whose pages come and
// go.

#include <algorithm>
#include <utility>
#include <vector>

#include "tandem/allocator/address/page_table.h"
#include "tandem/allocator/address/space.h"
#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

// The small zone gets only addresses beyond the limit, so that the largest
// block still fits in the main one.
size_t SmallZoneBytes(const PagedBacking::Layout& layout, size_t limit_bytes) {
  constexpr size_t kMaxBytes = size_t{64} << 30;
  const size_t spare = layout.capacity - std::min(layout.capacity, limit_bytes);
  return std::min(spare / 4, kMaxBytes) / layout.page_size * layout.page_size;
}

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
    absl::StatusOr<Range*> range = CommitOrFree(TakeFromZone(size), trim);
    if (range.ok() && *range != nullptr) return range;
    return CommitOrFree(TakeCheapest(size), trim);
  }

  void Trim(size_t keep_bytes, const StreamOrder& order) override {
    std::vector<PageTable::Run> leaving;
    ForEachFree([&](const Range& range) {
      if (held_bytes() <= keep_bytes) return false;
      order.ForEachUnused(range.offset(), range.end(),
                          [&](uintptr_t begin, uintptr_t end) {
                            for (const PageTable::Run& run :
                                 pages_.CommittedWithin(begin, end)) {
                              pages_.Mark(run, /*committed=*/false);
                              CountReturned(run.bytes);
                              leaving.push_back(run);
                            }
                          });
      return true;
    });
    WithoutLock([&] {
      for (const PageTable::Run& run : leaving) {
        backing_->Release(run.begin - base_, run.bytes);
      }
    });
  }

  // A run counts only as far as the limit lets it have memory.
  size_t LargestFreeRun() const override {
    size_t largest = 0;
    ForEachFree([&](const Range& range) {
      const size_t missing = pages_.MissingBytes(range.offset(), range.end());
      const size_t beyond_limit =
          std::min(missing - std::min(missing, room()), range.size());
      largest = std::max(largest, range.size() - beyond_limit);
      return true;
    });
    return largest;
  }

  void ForEachRun(RunVisitor visit) const override {
    for (const PageTable::Run& run :
         pages_.CommittedWithin(base_, UINTPTR_MAX)) {
      visit(run.begin, run.begin + run.bytes);
    }
  }

 private:
  // The second zone wastes up to a page, which from here on is little.
  static constexpr size_t kMinPagesForSmallZone = 32;

  Range* TakeFromZone(size_t size) {
    const bool segregate =
        size <= kMaxSmallBytes && held_bytes() >= min_bytes_for_small_zone_;
    Range* range = segregate ? small_zone_.Take(size) : nullptr;
    return range != nullptr ? range : main_zone_.Take(size);
  }

  void ForEachFree(absl::FunctionRef<bool(const Range&)> visit) const {
    bool go_on = true;
    main_zone_.ForEachFree(
        [&](const Range& range) { return go_on = visit(range); });
    if (go_on) small_zone_.ForEachFree(visit);
  }

  // Size classes can miss a hole that fits, and know nothing of pages. So
  // before it fails, a request looks at every free range for the one that lacks
  // least memory at either end, where it shares a page with a live block.
  Range* TakeCheapest(size_t size) {
    const Range* cheapest = nullptr;
    size_t skipped = 0;
    size_t least_missing = SIZE_MAX;
    ForEachFree([&](const Range& range) {
      if (range.size() < size) return true;
      for (const size_t begin : {range.offset(), range.end() - size}) {
        const size_t missing = pages_.MissingBytes(begin, begin + size);
        // The page table grows with the highest address in use.
        const bool is_far = begin != range.offset() && missing >= size;
        if (is_far || missing >= least_missing) continue;
        cheapest = &range;
        skipped = begin - range.offset();
        least_missing = missing;
      }
      return least_missing > 0;
    });
    if (cheapest == nullptr) return nullptr;
    Range* filler = skipped > 0 ? cheapest->Take(skipped) : nullptr;
    Range* range = cheapest->Take(size);
    if (filler != nullptr) filler->Free();
    return range;
  }

  // The range is already taken, so trimming spares its pages.
  absl::StatusOr<Range*> CommitOrFree(Range* range, Trimmer trim) {
    if (range == nullptr) return range;
    absl::Status status;
    if (MakeRoom(pages_.MissingBytes(range->offset(), range->end()), trim)) {
      status = Commit(*range);
      if (status.ok()) return range;
      const size_t held = held_bytes();
      trim(0);  // The backing has a limit of its own.
      if (held_bytes() < held) status = Commit(*range);
      if (status.ok()) return range;
    }
    range->Free();
    TANDEM_RETURN_IF_ERROR(status);
    return nullptr;
  }

  absl::Status Commit(const Range& range) {
    for (const PageTable::Run& run :
         pages_.MissingUnder(range.offset(), range.end())) {
      TANDEM_RETURN_IF_ERROR(WithoutLock([&] {
        return CatchExceptions(
            [&] { return backing_->Commit(run.begin - base_, run.bytes); });
      }));
      pages_.Mark(run, /*committed=*/true);
      CountTaken(run.bytes);
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<PagedBacking> backing_;
  const uintptr_t base_;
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
