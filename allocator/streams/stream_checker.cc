#include "tandem/allocator/streams/stream_checker.h"

#include <sys/mman.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/core/future.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/status.h"

// AddressSanitizer's interface. The symbols are weak, so that memory is
// poisoned whenever the program has ASan, however this library was built.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace tandem::allocator {
namespace {

// Makes AddressSanitizer report any access to the bytes. Does nothing in a
// program without ASan.
void Poison(const std::byte* data, size_t bytes) {
  if (__asan_poison_memory_region != nullptr) {
    __asan_poison_memory_region(data, bytes);
  }
}

// Undoes Poison.
void Unpoison(const std::byte* data, size_t bytes) {
  if (__asan_unpoison_memory_region != nullptr) {
    __asan_unpoison_memory_region(data, bytes);
  }
}

// Gives the pages under the bytes back to the kernel, so that they are not
// resident until the next access. Returns whether that succeeded.
bool DiscardPages(std::byte* data, size_t bytes) {
  return madvise(data, RoundUp(bytes, PageSize()), MADV_DONTNEED) == 0;
}

// Returns the offset from `data` of the first page that is resident, or nullopt
// if none is or the kernel does not say.
std::optional<size_t> FirstResidentOffset(std::byte* data, size_t bytes) {
  std::vector<unsigned char> pages(RoundUp(bytes, PageSize()) / PageSize());
  if (mincore(data, bytes, pages.data()) != 0) return std::nullopt;
  const auto touched = std::ranges::find_if(
      pages, [](unsigned char page) { return (page & 1) != 0; });
  if (touched == pages.end()) return std::nullopt;
  return (touched - pages.begin()) * PageSize();
}

// Wraps a host backing to turn off huge pages and to poison new memory.
class CheckedBacking final : public PagedBacking {
 public:
  explicit CheckedBacking(std::shared_ptr<PagedBacking> memory)
      : memory_(std::move(memory)), layout_(memory_->layout()) {
    // With huge pages, touching one block would make its neighbours' pages
    // resident too.
    madvise(layout_.base, layout_.capacity, MADV_NOHUGEPAGE);
  }

  // Unpoisons the pages, since ASan would otherwise report accesses to whatever
  // is mapped at these addresses next.
  ~CheckedBacking() override {
    for (size_t page = 0; page < poisoned_pages_.size(); ++page) {
      if (poisoned_pages_[page]) {
        Unpoison(layout_.base + page * layout_.page_size, layout_.page_size);
      }
    }
  }

  Layout layout() const override { return layout_; }

  absl::Status Commit(size_t offset, size_t bytes) override {
    TANDEM_RETURN_IF_ERROR(memory_->Commit(offset, bytes));
    Poison(layout_.base + offset, bytes);
    const size_t end_page = (offset + bytes) / layout_.page_size;
    poisoned_pages_.resize(std::max(poisoned_pages_.size(), end_page));
    std::fill(poisoned_pages_.begin() + offset / layout_.page_size,
              poisoned_pages_.begin() + end_page, true);
    return absl::OkStatus();
  }

  void Release(size_t offset, size_t bytes) override {
    memory_->Release(offset, bytes);
  }

 private:
  const std::shared_ptr<PagedBacking> memory_;
  const Layout layout_;
  // For each page, whether it has ever been committed, and so poisoned.
  std::vector<bool> poisoned_pages_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Backing>> NewCheckedBacking(size_t capacity) {
  TANDEM_ASSIGN_OR_RETURN(auto memory, NewPrivateBacking(capacity));
  std::byte* const first_page = memory->layout().base;
  // Test the method: a page that was just discarded must not be resident.
  if (!DiscardPages(first_page, 1) || FirstResidentOffset(first_page, 1)) {
    return Unimplemented(
        "check_streams cannot work here: the process's memory is locked, or "
        "the kernel does not say which pages are present");
  }
  return std::make_shared<CheckedBacking>(std::move(memory));
}

void StreamChecker::MarkAllocated(const std::byte* data, size_t bytes) {
  Unpoison(data, bytes);
}

Future<> StreamChecker::Watch(const Block& block, const PendingUses& uses) {
  std::vector<Future<>> recorded;
  for (const PendingUse& use : uses) recorded.push_back(use.end);
  // The streams that are busy now and were not recorded on the block. Only
  // these can touch it after the recorded uses have finished.
  std::vector<Future<>> unrecorded_work;
  std::vector<uint64_t> unrecorded_streams;
  if (!device_.is_cpu()) {
    for (const auto& [stream_id, work] : device_.impl()->BusyStreams()) {
      if (std::ranges::count(uses, stream_id, &PendingUse::stream_id) > 0) {
        continue;
      }
      unrecorded_work.push_back(work);
      unrecorded_streams.push_back(stream_id);
    }
  }
  auto check_pages = [self = shared_from_this(), block,
                      unrecorded_streams =
                          std::move(unrecorded_streams)](const absl::Status&) {
    const std::optional<size_t> offset =
        FirstResidentOffset(block.data, block.bytes);
    if (!offset) return;
    const MutexLock lock(self->mutex_);
    self->first_error_.Update(FailedPrecondition(
        "a RecordStream is missing: block %d (%d bytes at %p, allocated on "
        "stream %d) was used after it was freed, in the page at offset %d; "
        "the streams that had work queued and were not recorded: %s",
        block.id, block.bytes, block.data, block.stream_id, *offset,
        absl::StrJoin(unrecorded_streams, ", ")));
  };
  return JoinAll(recorded).OnReady(
      [block, unrecorded_work = std::move(unrecorded_work),
       check_pages = std::move(check_pages)](const absl::Status&) {
        Poison(block.data, RoundUp(block.bytes, PageSize()));
        if (unrecorded_work.empty() || !DiscardPages(block.data, block.bytes)) {
          return Future<>();
        }
        return JoinAll(unrecorded_work).OnReady(check_pages);
      });
}

absl::Status StreamChecker::first_error() {
  const MutexLock lock(mutex_);
  return first_error_;
}

}  // namespace tandem::allocator
