#ifndef TANDEM_ALLOCATOR_PAGE_TABLE_H_
#define TANDEM_ALLOCATOR_PAGE_TABLE_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tandem/allocator/backing.h"

namespace tandem::allocator {

// Remembers which pages of a Backing have memory, so that it is called only for
// a change, and once for each run of pages. Arguments are byte offsets.
//
// Thread-compatible.
class PageTable {
 public:
  explicit PageTable(std::shared_ptr<Backing> backing);

  const std::shared_ptr<Backing>& backing() const { return backing_; }
  size_t committed_bytes() const { return committed_bytes_; }
  size_t committed_pages() const { return committed_bytes_ >> page_bits_; }
  size_t peak_committed_bytes() const { return peak_committed_bytes_; }
  size_t backing_calls() const { return backing_calls_; }

  // How much Commit(begin, end) would add.
  size_t MissingBytes(size_t begin, size_t end) const {
    const size_t page = begin >> page_bits_;
    const bool within_one_page = (end - 1) >> page_bits_ == page;
    return within_one_page && IsCommitted(page) ? 0 : CountMissing(begin, end);
  }

  // Puts memory behind every page that the bytes touch.
  absl::Status Commit(size_t begin, size_t end);

  // Takes it away from every page that lies wholly inside them.
  void Release(size_t begin, size_t end);

  // In ascending order.
  void ForEachCommittedRun(
      absl::FunctionRef<void(size_t begin, size_t end)> visit) const;

 private:
  size_t CountMissing(size_t begin, size_t end) const;
  bool IsCommitted(size_t page) const {
    return page < committed_.size() && committed_[page];
  }

  // The first page from `page` on whose state differs from it, at most `end`.
  size_t EndOfRun(size_t page, size_t end) const;
  void MarkRun(size_t page, size_t end, bool committed);

  const std::shared_ptr<Backing> backing_;
  const size_t page_size_;
  const int page_bits_;
  std::vector<bool> committed_;  // Up to the highest page ever committed.
  size_t committed_bytes_ = 0;
  size_t peak_committed_bytes_ = 0;
  size_t backing_calls_ = 0;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_PAGE_TABLE_H_
