// Implements Space (space.h) over a SegmentBacking, such as cudaMalloc. No
// block spans two segments, and a segment can be returned to the backing only
// when all of it is free.

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "tandem/allocator/address/space.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

constexpr size_t kUnit = SegmentBacking::kUnit;

class SegmentedSpace final : public Space {
 public:
  SegmentedSpace(std::shared_ptr<SegmentBacking> backing, size_t limit_bytes,
                 size_t alignment, SpinLock& lock)
      : Space(limit_bytes, kUnit, lock),
        backing_(std::move(backing)),
        alignment_(alignment) {}

  ~SegmentedSpace() override {
    for (const auto& [address, bytes] : segments_) {
      backing_->Free(ToPointer(address), bytes);
    }
  }

  Range* TakeCached(size_t size) override { return ZoneFor(size).Take(size); }

  absl::StatusOr<Range*> Grow(size_t size, Trimmer trim) override {
    if (Range* range = TakeCached(size)) return range;
    const size_t min_bytes = RoundUp(size, kUnit);
    absl::Status status;
    if (MakeRoom(min_bytes, trim)) {
      status =
          AddSegment(size, std::max(min_bytes, PreferredSegmentBytes(size)));
      if (!status.ok()) {
        // The backing may have a limit of its own: return all unused memory,
        // and ask for the smallest segment that will do.
        trim(0);
        status = AddSegment(size, min_bytes);
      }
    }
    // If no segment could be added, the other zone is the last resort.
    for (Ranges* zone : {&ZoneFor(size), &small_zone_, &main_zone_}) {
      if (Range* range = zone->Take(size)) return range;
    }
    TANDEM_RETURN_IF_ERROR(status);
    return nullptr;
  }

  void Trim(size_t keep_bytes, const StreamOrder& order) override {
    std::vector<std::pair<uintptr_t, size_t>> to_free;
    for (Ranges* zone : {&main_zone_, &small_zone_}) {
      std::vector<const Range*> unused;
      zone->ForEachFree([&](const Range& range) {
        if (IsWholeSegment(range) &&
            !order.HasUses(range.offset(), range.end())) {
          unused.push_back(&range);
        }
        return true;
      });
      for (const Range* range : unused) {
        if (reserved_bytes() <= keep_bytes) break;
        to_free.emplace_back(range->offset(), range->size());
        segments_.erase(range->offset());
        CountReturned(range->size());
        zone->RemoveSegment(*range);
      }
    }
    WithoutLock([&] {
      for (const auto& [address, bytes] : to_free) {
        backing_->Free(ToPointer(address), bytes);
      }
    });
  }

  size_t LargestFreeRun() const override {
    size_t largest = headroom_bytes();
    for (const Ranges* zone : {&main_zone_, &small_zone_}) {
      zone->ForEachFree([&](const Range& range) {
        largest = std::max(largest, range.size());
        return true;
      });
    }
    return largest;
  }

  void ForEachBackedRun(RunVisitor visit) const override {
    for (const auto& [address, bytes] : segments_) {
      visit(address, address + bytes);
    }
  }

 private:
  Ranges& ZoneFor(size_t size) {
    return size <= kMaxSmallBytes ? small_zone_ : main_zone_;
  }

  // Returns the preferred size of a new segment for a block of `size`. The
  // caller raises it if the block needs more.
  //
  // In the main zone it is an eighth of the reserved memory, up to 32 MiB, so
  // that medium blocks share a segment and little is wasted at its end.
  size_t PreferredSegmentBytes(size_t size) const {
    constexpr size_t kMaxBytes = size_t{32} << 20;
    if (size <= kMaxSmallBytes) return kUnit;
    return RoundDown(
        std::min({reserved_bytes() / 8, kMaxBytes, headroom_bytes()}), kUnit);
  }

  bool IsWholeSegment(const Range& range) const {
    const auto segment = segments_.find(range.offset());
    return segment != segments_.end() && segment->second == range.size();
  }

  // Allocates a segment of `bytes`, and adds it to the zone for blocks of
  // `size`. Releases the lock while it calls the backing.
  absl::Status AddSegment(size_t size, size_t bytes) {
    TANDEM_ASSIGN_OR_RETURN(const uintptr_t address, WithoutLock([&] {
                              return AllocateSegment(bytes);
                            }));
    segments_.emplace(address, bytes);
    ZoneFor(size).AddSegment(address, bytes);
    CountTaken(bytes);
    return absl::OkStatus();
  }

  // Asks the backing for a segment and returns its address. An exception, a
  // null segment or a misaligned one becomes an error.
  absl::StatusOr<uintptr_t> AllocateSegment(size_t bytes) const {
    TANDEM_ASSIGN_OR_RETURN(std::byte* const data, CatchExceptions([&] {
                              return backing_->Allocate(bytes);
                            }));
    if (data == nullptr) return InvalidArgument("it gave a null segment");
    const auto address = reinterpret_cast<uintptr_t>(data);
    if (address % alignment_ == 0) return address;
    backing_->Free(data, bytes);
    return InvalidArgument("its segment at %#x is not aligned to %d", address,
                           alignment_);
  }

  const std::shared_ptr<SegmentBacking> backing_;
  const size_t alignment_;
  // The size of each segment, by its address.
  std::map<uintptr_t, size_t> segments_;
  Ranges small_zone_{0, 0};
  Ranges main_zone_{0, 0};
};

}  // namespace

std::unique_ptr<Space> NewSegmentedSpace(
    std::shared_ptr<SegmentBacking> backing, size_t limit_bytes,
    size_t alignment, SpinLock& lock) {
  return std::make_unique<SegmentedSpace>(std::move(backing), limit_bytes,
                                          alignment, lock);
}

}  // namespace tandem::allocator
