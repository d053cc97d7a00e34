#ifndef TANDEM_ALLOCATOR_ADDRESS_PAGE_TABLE_H_
#define TANDEM_ALLOCATOR_ADDRESS_PAGE_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tandem::allocator {

// Remembers which pages of a PagedBacking have memory, so that it is called
// only for a change, and once for each run of pages. Arguments are addresses.
//
// Thread-compatible.
class PageTable {
 public:
  // Whole pages.
  struct Run {
    uintptr_t begin;
    size_t bytes;
  };

  PageTable(uintptr_t base, size_t page_size);

  // The size of the pages that the bytes touch, and that have no memory.
  size_t MissingBytes(uintptr_t begin, uintptr_t end) const {
    const size_t page = PageOf(begin);
    const bool within_one_page = PageOf(end - 1) == page;
    return within_one_page && IsCommitted(page) ? 0 : CountMissing(begin, end);
  }

  // Those pages, in ascending order.
  std::vector<Run> MissingUnder(uintptr_t begin, uintptr_t end) const;

  // The pages that lie wholly inside the bytes and have memory, likewise.
  std::vector<Run> CommittedWithin(uintptr_t begin, uintptr_t end) const;

  void Mark(const Run& run, bool committed);

 private:
  size_t PageOf(uintptr_t address) const {
    return (address - base_) >> page_bits_;
  }
  bool IsCommitted(size_t page) const {
    return page < committed_.size() && committed_[page] != 0;
  }
  size_t CountMissing(uintptr_t begin, uintptr_t end) const;
  std::vector<Run> Runs(size_t page, size_t end_page, bool committed) const;

  const uintptr_t base_;
  const int page_bits_;
  std::vector<uint8_t> committed_;  // Up to the highest page ever committed.
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ADDRESS_PAGE_TABLE_H_
