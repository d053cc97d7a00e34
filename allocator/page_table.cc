#include "tandem/allocator/page_table.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::allocator {

PageTable::PageTable(std::shared_ptr<Backing> backing)
    : backing_(std::move(backing)),
      page_size_(backing_->layout().page_size),
      page_bits_(std::countr_zero(page_size_)) {}

size_t PageTable::CountMissing(size_t begin, size_t end) const {
  const size_t first_page = begin / page_size_;
  const size_t end_page = (end + page_size_ - 1) / page_size_;
  size_t missing = end_page - first_page;
  for (size_t page = first_page; page < std::min(end_page, committed_.size());
       ++page) {
    if (committed_[page]) --missing;
  }
  return missing * page_size_;
}

void PageTable::ForEachCommittedRun(
    absl::FunctionRef<void(size_t begin, size_t end)> visit) const {
  for (size_t page = 0; page < committed_.size();) {
    const size_t run_end = EndOfRun(page, committed_.size());
    if (committed_[page]) visit(page * page_size_, run_end * page_size_);
    page = run_end;
  }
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
}

}  // namespace tandem::allocator
