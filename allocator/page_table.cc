#include "tandem/allocator/page_table.h"

#include <algorithm>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::allocator {

PageTable::PageTable(std::shared_ptr<Backing> backing)
    : backing_(std::move(backing)), page_size_(backing_->layout().page_size) {}

size_t PageTable::CountMissing(size_t begin, size_t end) const {
  size_t missing = 0;
  for (size_t page = begin / page_size_; page * page_size_ < end; ++page) {
    if (!IsCommitted(page)) missing += page_size_;
  }
  return missing;
}

absl::Status PageTable::Commit(size_t begin, size_t end) {
  const size_t end_page = (end + page_size_ - 1) / page_size_;
  for (size_t page = begin / page_size_; page < end_page;) {
    const size_t run_end = EndOfRun(page, end_page);
    if (!IsCommitted(page)) {
      TANDEM_RETURN_IF_ERROR(
          backing_->Commit(page * page_size_, (run_end - page) * page_size_));
      MarkRun(page, run_end, /*committed=*/true);
    }
    page = run_end;
  }
  return absl::OkStatus();
}

void PageTable::Release(size_t begin, size_t end) {
  const size_t end_page = std::min(end / page_size_, committed_.size());
  for (size_t page = (begin + page_size_ - 1) / page_size_; page < end_page;) {
    const size_t run_end = EndOfRun(page, end_page);
    if (IsCommitted(page)) {
      backing_->Release(page * page_size_, (run_end - page) * page_size_);
      MarkRun(page, run_end, /*committed=*/false);
    }
    page = run_end;
  }
}

size_t PageTable::EndOfRun(size_t page, size_t end) const {
  size_t next = page + 1;
  while (next < end && IsCommitted(next) == IsCommitted(page)) ++next;
  return next;
}

void PageTable::MarkRun(size_t page, size_t end, bool committed) {
  committed_.resize(std::max(committed_.size(), end));
  for (size_t i = page; i < end; ++i) committed_[i] = committed;
  const size_t bytes = (end - page) * page_size_;
  committed_bytes_ =
      committed ? committed_bytes_ + bytes : committed_bytes_ - bytes;
  peak_committed_bytes_ = std::max(peak_committed_bytes_, committed_bytes_);
  ++backing_calls_;

  solid_end_ = std::min(solid_end_, page * page_size_);
  while (IsCommitted(solid_end_ / page_size_)) solid_end_ += page_size_;
}

}  // namespace tandem::allocator
