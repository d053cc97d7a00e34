#include "tandem/allocator/address/ranges.h"

#include <bit>
#include <utility>

namespace tandem::allocator {

Ranges::Ranges(size_t begin, size_t end) : tail_(NewRange()) {
  tail_->offset_ = begin;
  tail_->size_ = end - begin;
  tail_->is_free_ = true;
}

Ranges::Range* Ranges::Take(size_t size) {
  const Range* source = FindFit(size);
  return source == nullptr ? nullptr : TakeFrom(*source, size);
}

Ranges::Range* Ranges::TakeFrom(const Range& free_range, size_t size) {
  auto* source = const_cast<Range*>(&free_range);  // Owned by nodes_.
  if (source != tail_) {
    RemoveFromFreeList(source);
    if (source->size_ == size) {
      source->is_free_ = false;
      return source;
    }
  }
  // Split the source: a new node gets its first `size` bytes.
  Range* taken = NewRange();
  taken->offset_ = source->offset_;
  taken->size_ = size;
  taken->is_free_ = false;
  taken->before_ = std::exchange(source->before_, taken);
  taken->after_ = source;
  if (taken->before_ != nullptr) taken->before_->after_ = taken;
  source->offset_ += size;
  source->size_ -= size;
  if (source != tail_) AddToFreeList(source);
  return taken;
}

void Ranges::Free(Range* range) {
  range->is_free_ = true;
  if (Range* before = range->before_; before != nullptr && before->is_free_) {
    RemoveFromFreeList(before);
    MergeWithPredecessor(range, before);
  }
  if (Range* after = range->after_; after->is_free_) {
    if (after != tail_) RemoveFromFreeList(after);
    MergeWithPredecessor(after, range);
    range = after;
  }
  if (range != tail_) AddToFreeList(range);
}

void Ranges::AddSegment(size_t begin, size_t size) {
  // Carve the segment out of the tail, followed by a fence: an empty range that
  // is never freed, and so keeps the segment from merging with the next.
  tail_->offset_ = begin;
  tail_->size_ = size;
  Range* segment = TakeFrom(*tail_, size);
  TakeFrom(*tail_, 0);
  Free(segment);
}

void Ranges::RemoveSegment(const Range& segment) {
  auto* range = const_cast<Range*>(&segment);  // Owned by nodes_.
  Range* fence = range->after_;
  RemoveFromFreeList(range);
  fence->after_->before_ = range->before_;
  if (range->before_ != nullptr) range->before_->after_ = fence->after_;
  fence->next_ = spare_nodes_;
  range->next_ = fence;
  spare_nodes_ = range;
}

void Ranges::ForEachFree(absl::FunctionRef<bool(const Range&)> visit) const {
  for (const Range* range = tail_; range != nullptr; range = range->before_) {
    if (range->is_free_ && range->size_ > 0 && !visit(*range)) return;
  }
}

int Ranges::SizeClassOf(size_t size) {
  static_assert(kMinSize >= kClassesPerLevel);
  const int level = static_cast<int>(std::bit_width(size | kMinSize)) - 1;
  const int step =
      static_cast<int>(size >> (level - kClassBits)) % kClassesPerLevel;
  return level * kClassesPerLevel + step;
}

Ranges::Range* Ranges::FindFit(size_t size) {
  // The request's own class may hold ranges that are too small, so plain TLSF
  // skips it. Try its newest range anyway: in a steady loop that is the very
  // block which was freed last.
  const int size_class = SizeClassOf(size);
  Range* own = free_lists_[size_class];
  if (own != nullptr && own->size_ >= size) return own;
  if (Range* larger = FirstInLargerClass(size_class)) return larger;
  if (tail_->size_ >= size) return tail_;
  // Only a request that would otherwise fail pays for a full search.
  while (own != nullptr && own->size_ < size) own = own->next_;
  return own;
}

Ranges::Range* Ranges::FirstInLargerClass(int size_class) const {
  int level = size_class / kClassesPerLevel;
  // Search the larger classes of the same level, and then the higher levels.
  uint32_t steps = classes_in_use_[level] &
                   (~uint32_t{1} << (size_class % kClassesPerLevel));
  if (steps == 0) {
    const uint64_t levels = levels_in_use_ & (~uint64_t{1} << level);
    if (levels == 0) return nullptr;
    level = std::countr_zero(levels);
    steps = classes_in_use_[level];
  }
  return free_lists_[level * kClassesPerLevel + std::countr_zero(steps)];
}

void Ranges::AddToFreeList(Range* range) {
  const int size_class = SizeClassOf(range->size_);
  range->previous_ = nullptr;
  range->next_ = std::exchange(free_lists_[size_class], range);
  if (range->next_ != nullptr) range->next_->previous_ = range;
  const int level = size_class / kClassesPerLevel;
  classes_in_use_[level] |= uint32_t{1} << (size_class % kClassesPerLevel);
  levels_in_use_ |= uint64_t{1} << level;
}

void Ranges::RemoveFromFreeList(Range* range) {
  if (range->next_ != nullptr) range->next_->previous_ = range->previous_;
  if (range->previous_ != nullptr) {
    range->previous_->next_ = range->next_;
    return;
  }
  const int size_class = SizeClassOf(range->size_);
  free_lists_[size_class] = range->next_;
  if (range->next_ != nullptr) return;
  const int level = size_class / kClassesPerLevel;
  classes_in_use_[level] &= ~(uint32_t{1} << (size_class % kClassesPerLevel));
  if (classes_in_use_[level] == 0) levels_in_use_ &= ~(uint64_t{1} << level);
}

Ranges::Range* Ranges::NewRange() {
  if (spare_nodes_ == nullptr) {
    nodes_.emplace_back().ranges_ = this;
    return &nodes_.back();
  }
  return std::exchange(spare_nodes_, spare_nodes_->next_);
}

void Ranges::MergeWithPredecessor(Range* range, Range* before) {
  range->offset_ = before->offset_;
  range->size_ += before->size_;
  range->before_ = before->before_;
  if (range->before_ != nullptr) range->before_->after_ = range;
  before->next_ = std::exchange(spare_nodes_, before);
}

}  // namespace tandem::allocator
