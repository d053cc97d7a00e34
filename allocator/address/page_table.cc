#include "tandem/allocator/address/page_table.h"

#include <algorithm>
#include <bit>

namespace tandem::allocator {

PageTable::PageTable(uintptr_t base, size_t page_size)
    : base_(base), page_bits_(std::countr_zero(page_size)) {}

std::vector<PageTable::Run> PageTable::MissingRuns(uintptr_t begin,
                                                   uintptr_t end) const {
  return FindRuns(PageOf(begin), PageOf(end - 1) + 1, /*committed=*/false);
}

std::vector<PageTable::Run> PageTable::CommittedRunsWithin(
    uintptr_t begin, uintptr_t end) const {
  return FindRuns(PageOf(begin + (size_t{1} << page_bits_) - 1),
                  std::min(PageOf(end), committed_.size()), /*committed=*/true);
}

void PageTable::SetCommitted(const Run& run, bool committed) {
  const size_t end_page = PageOf(run.begin + run.bytes);
  committed_.resize(std::max(committed_.size(), end_page));
  std::fill(committed_.begin() + PageOf(run.begin),
            committed_.begin() + end_page, committed ? 1 : 0);
}

size_t PageTable::CountMissing(uintptr_t begin, uintptr_t end) const {
  const size_t first_page = PageOf(begin);
  const size_t end_page = PageOf(end - 1) + 1;
  const size_t present =
      std::count(committed_.begin() + std::min(first_page, committed_.size()),
                 committed_.begin() + std::min(end_page, committed_.size()), 1);
  return (end_page - first_page - present) << page_bits_;
}

std::vector<PageTable::Run> PageTable::FindRuns(size_t page, size_t end_page,
                                                bool committed) const {
  std::vector<Run> runs;
  while (page < end_page) {
    const size_t first = page;
    while (page < end_page && IsCommitted(page) == IsCommitted(first)) ++page;
    if (IsCommitted(first) == committed) {
      runs.push_back(
          {base_ + (first << page_bits_), (page - first) << page_bits_});
    }
  }
  return runs;
}

}  // namespace tandem::allocator
