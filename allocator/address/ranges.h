#ifndef TANDEM_ALLOCATOR_ADDRESS_RANGES_H_
#define TANDEM_ALLOCATOR_ADDRESS_RANGES_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>

#include "absl/functional/function_ref.h"

namespace tandem::allocator {

// The first layer: which offsets of an address range are free. It touches no
// memory, and both taking and freeing cost constant time.
//
// Free ranges are kept in size classes, 32 for each power of two (the TLSF
// scheme), and merge with their neighbours at once. The free range at the very
// end is used only when no other fits, which keeps the used part compact.
//
// Thread-compatible.
class Ranges {
 public:
  class Range {
   public:
    size_t offset() const { return offset_; }
    size_t size() const { return size_; }
    size_t end() const { return offset_ + size_; }

    // Takes `size` bytes from the start of a free range that is large enough.
    Range* Take(size_t size) const { return ranges_->TakeFrom(*this, size); }

    // Gives back one that was taken.
    void Free() { ranges_->Free(this); }

   private:
    friend class Ranges;

    Ranges* ranges_ = nullptr;
    size_t offset_ = 0;
    size_t size_ = 0;
    bool is_free_ = false;
    Range* before_ = nullptr;  // Neighbours by address.
    Range* after_ = nullptr;
    Range* previous_ = nullptr;  // Neighbours in a size class.
    Range* next_ = nullptr;
  };

  // Every size that this class takes is at least this large.
  static constexpr size_t kMinSize = 64;

  Ranges(size_t begin, size_t end);
  Ranges(const Ranges&) = delete;
  Ranges& operator=(const Ranges&) = delete;

  // Takes exactly `size` bytes, a multiple of kMinSize. Returns null only if no
  // free range is that large.
  Range* Take(size_t size);

  // Adds free bytes that never merge with others, to one that began empty.
  void AddSegment(size_t begin, size_t size);

  // Removes a free range that is a whole segment.
  void RemoveSegment(const Range& segment);

  // Visits the free ranges from the last to the first, while `visit` returns
  // true.
  void ForEachFree(absl::FunctionRef<bool(const Range&)> visit) const;

 private:
  static constexpr int kClassBits = 5;
  static constexpr int kClassesPerLevel = 1 << kClassBits;
  static constexpr int kLevels = 64;

  static int ClassOf(size_t size);

  Range* TakeFrom(const Range& free_range, size_t size);
  void Free(Range* range);
  Range* FindFit(size_t size);
  Range* FirstAbove(int size_class) const;
  void List(Range* range);
  void Unlist(Range* range);
  Range* NewRange();
  void Absorb(Range* range, Range* before);

  std::deque<Range> nodes_;  // A deque never moves them.
  Range* spare_nodes_ = nullptr;
  Range* last_;  // Always free, in no class, and possibly empty.

  uint64_t levels_in_use_ = 0;
  std::array<uint32_t, kLevels> classes_in_use_ = {};
  std::array<Range*, kLevels * kClassesPerLevel> classes_ = {};
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ADDRESS_RANGES_H_
