#ifndef TANDEM_ALLOCATOR_ADDRESS_PAGE_TABLE_H_
#define TANDEM_ALLOCATOR_ADDRESS_PAGE_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tandem::allocator {

// Tracks which pages of a PagedBacking are committed, that is, have memory
// behind them. The allocator can then call the backing only for pages that must
// change, and only once for each run of adjacent pages.
//
// Every `begin` and `end` is an address, and [begin, end) need not be aligned
// to pages.
//
// Thread-compatible.
class PageTable {
 public:
  // Adjacent whole pages.
  struct Run {
    uintptr_t begin;
    size_t bytes;
  };

  // Starts with no page committed. `page_size` must be a power of two.
  PageTable(uintptr_t base, size_t page_size);

  // Returns the total size of the uncommitted pages that overlap [begin, end).
  size_t MissingBytes(uintptr_t begin, uintptr_t end) const {
    const size_t page = PageOf(begin);
    const bool within_one_page = PageOf(end - 1) == page;
    return within_one_page && IsCommitted(page) ? 0 : CountMissing(begin, end);
  }

  // Returns the uncommitted pages that overlap [begin, end), in ascending
  // order.
  std::vector<Run> MissingRuns(uintptr_t begin, uintptr_t end) const;

  // Returns the committed pages that lie wholly inside [begin, end), in
  // ascending order.
  std::vector<Run> CommittedRunsWithin(uintptr_t begin, uintptr_t end) const;

  void SetCommitted(const Run& run, bool committed);

 private:
  // Returns the index of the page that contains `address`.
  size_t PageOf(uintptr_t address) const {
    return (address - base_) >> page_bits_;
  }
  bool IsCommitted(size_t page) const {
    return page < committed_.size() && committed_[page] != 0;
  }

  // Computes MissingBytes in the general case.
  size_t CountMissing(uintptr_t begin, uintptr_t end) const;

  // Returns the longest runs among the pages with indices [page, end_page) that
  // are committed, or that are uncommitted if `committed` is false.
  std::vector<Run> FindRuns(size_t page, size_t end_page, bool committed) const;

  const uintptr_t base_;
  // The base-2 logarithm of the page size.
  const int page_bits_;
  // One flag for each page, up to the highest page that was ever committed.
  std::vector<uint8_t> committed_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ADDRESS_PAGE_TABLE_H_
