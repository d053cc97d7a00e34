#ifndef TANDEM_ALLOCATOR_ADDRESS_RANGES_H_
#define TANDEM_ALLOCATOR_ADDRESS_RANGES_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>

#include "absl/functional/function_ref.h"

namespace tandem::allocator {

// Tracks which parts of an address range are free, and chooses where each block
// goes. This is the allocator's lowest layer. It keeps its metadata outside the
// range, and so touches none of the memory that it manages.
//
// The algorithm is TLSF (two-level segregated fit), in which taking and freeing
// cost constant time. Free ranges are kept in one list for each size class,
// with 32 classes for each power of two, and two levels of bitmaps say which
// lists are not empty.
//
// These always hold:
// - Every range, free or taken, is in one list that links it to its neighbours.
// - No two neighbours are both free: a freed range merges with them at once.
// - The last range, the tail, is free and in no size class. It is used only
//   when the size classes offer no fit, which keeps the used part compact.
//
// Thread-compatible.
class Ranges {
 public:
  // The bytes [offset(), end()), which are all free or all taken. The Ranges
  // object owns it.
  class Range {
   public:
    size_t offset() const { return offset_; }
    size_t size() const { return size_; }
    size_t end() const { return offset_ + size_; }

    // Takes `size` bytes from the start of this range, which must be free and
    // large enough, and returns them. If bytes are left, this object describes
    // them.
    Range* Take(size_t size) const { return ranges_->TakeFrom(*this, size); }

    // Frees this range, which must be taken. Do not use the object afterwards.
    void Free() { ranges_->Free(this); }

   private:
    friend class Ranges;
    friend class IdleRanges;  // Links taken ranges through `next_`.

    Ranges* ranges_ = nullptr;
    size_t offset_ = 0;
    size_t size_ = 0;
    bool is_free_ = false;
    // The neighbours by address, free or taken.
    Range* before_ = nullptr;
    Range* after_ = nullptr;
    // The neighbours in the free list of a size class. `next_` also links the
    // spare nodes.
    Range* previous_ = nullptr;
    Range* next_ = nullptr;
  };

  // The smallest size that may be taken, in bytes.
  static constexpr size_t kMinSize = 64;

  // Starts with all of [begin, end) free.
  Ranges(size_t begin, size_t end);
  Ranges(const Ranges&) = delete;
  Ranges& operator=(const Ranges&) = delete;

  // Takes exactly `size` bytes, a multiple of kMinSize. Returns null only if no
  // free range is that large.
  Range* Take(size_t size);

  // Adds `size` free bytes at `begin` as a segment, which never merges with
  // other segments, even adjacent ones. This object must have been constructed
  // with an empty range.
  void AddSegment(size_t begin, size_t size);

  // Removes `segment`, which must be a free range that covers a whole segment.
  void RemoveSegment(const Range& segment);

  // Calls `visit` for each free range until it returns false, from the highest
  // offset to the lowest. Segments are visited from the newest to the oldest,
  // whatever their offsets.
  void ForEachFree(absl::FunctionRef<bool(const Range&)> visit) const;

 private:
  // A level holds the sizes from one power of two up to the next. The
  // kClassBits bits below a size's highest set bit choose its class within the
  // level.
  static constexpr int kClassBits = 5;
  static constexpr int kClassesPerLevel = 1 << kClassBits;
  static constexpr int kLevels = 64;

  // Returns the index in `free_lists_` for ranges of `size` bytes.
  static int SizeClassOf(size_t size);

  // Implements Range::Take.
  Range* TakeFrom(const Range& free_range, size_t size);

  // Marks `range` as free, and merges it with its free neighbours.
  void Free(Range* range);

  // Returns a free range of at least `size` bytes, or null if there is none.
  Range* FindFit(size_t size);

  // Returns the first range of the smallest non-empty class above `size_class`,
  // or null if all of those classes are empty.
  Range* FirstInLargerClass(int size_class) const;

  // Pushes `range` onto the front of its size class's list.
  void AddToFreeList(Range* range);
  void RemoveFromFreeList(Range* range);

  // Returns a spare or new node. The caller must set its fields.
  Range* NewRange();

  // Extends `range` backwards over `before`, whose node becomes a spare.
  void MergeWithPredecessor(Range* range, Range* before);

  // Owns every Range. A deque never moves its elements, so pointers stay valid.
  std::deque<Range> nodes_;
  // The head of the list of nodes that await reuse.
  Range* spare_nodes_ = nullptr;
  // The last range: always free, in no size class, and possibly empty.
  Range* tail_;

  // Bit i is set if any class of level i has a free range.
  uint64_t levels_in_use_ = 0;
  // For each level, bit i is set if its class i has a free range.
  std::array<uint32_t, kLevels> classes_in_use_ = {};
  // The head of each size class's list, which is the range that was added last.
  std::array<Range*, kLevels * kClassesPerLevel> free_lists_ = {};
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ADDRESS_RANGES_H_
