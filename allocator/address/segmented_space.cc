// The Space over a SegmentBacking: no block spans two segments, and only a
// wholly free one can be returned.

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
    const size_t least = RoundUp(size, kUnit);
    absl::Status status;
    if (MakeRoom(least, trim)) {
      status = AddSegment(size, std::max(least, GenerousBytes(size)));
      if (!status.ok()) {
        trim(0);  // The backing has a limit of its own.
        status = AddSegment(size, least);
      }
    }
    // The other zone is the last resort.
    for (Ranges* zone : {&ZoneFor(size), &small_zone_, &main_zone_}) {
      if (Range* range = zone->Take(size)) return range;
    }
    TANDEM_RETURN_IF_ERROR(status);
    return nullptr;
  }

  void Trim(size_t keep_bytes, const StreamOrder& order) override {
    std::vector<std::pair<uintptr_t, size_t>> leaving;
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
        if (held_bytes() <= keep_bytes) break;
        leaving.emplace_back(range->offset(), range->size());
        segments_.erase(range->offset());
        CountReturned(range->size());
        zone->RemoveSegment(*range);
      }
    }
    WithoutLock([&] {
      for (const auto& [address, bytes] : leaving) {
        backing_->Free(ToPointer(address), bytes);
      }
    });
  }

  size_t LargestFreeRun() const override {
    size_t largest = room();
    for (const Ranges* zone : {&main_zone_, &small_zone_}) {
      zone->ForEachFree([&](const Range& range) {
        largest = std::max(largest, range.size());
        return true;
      });
    }
    return largest;
  }

  void ForEachRun(RunVisitor visit) const override {
    for (const auto& [address, bytes] : segments_) {
      visit(address, address + bytes);
    }
  }

 private:
  Ranges& ZoneFor(size_t size) {
    return size <= kMaxSmallBytes ? small_zone_ : main_zone_;
  }

  // Segments grow with the memory held, so that middling blocks share one and
  // waste little at its end.
  size_t GenerousBytes(size_t size) const {
    constexpr size_t kMaxBytes = size_t{32} << 20;
    if (size <= kMaxSmallBytes) return kUnit;
    return RoundDown(std::min({held_bytes() / 8, kMaxBytes, room()}), kUnit);
  }

  bool IsWholeSegment(const Range& range) const {
    const auto segment = segments_.find(range.offset());
    return segment != segments_.end() && segment->second == range.size();
  }

  // Adds one to the zone of blocks of `size`.
  absl::Status AddSegment(size_t size, size_t bytes) {
    TANDEM_ASSIGN_OR_RETURN(const uintptr_t address,
                            WithoutLock([&] { return Obtain(bytes); }));
    segments_.emplace(address, bytes);
    ZoneFor(size).AddSegment(address, bytes);
    CountTaken(bytes);
    return absl::OkStatus();
  }

  absl::StatusOr<uintptr_t> Obtain(size_t bytes) const {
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
  std::map<uintptr_t, size_t> segments_;  // Each one's size, by address.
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
