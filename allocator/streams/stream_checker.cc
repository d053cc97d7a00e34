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

// Weak, so that the marks are made whenever the program has ASan, however this
// library was built.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace tandem::allocator {
namespace {

void Poison(const std::byte* data, size_t bytes) {
  if (__asan_poison_memory_region != nullptr) {
    __asan_poison_memory_region(data, bytes);
  }
}

void Unpoison(const std::byte* data, size_t bytes) {
  if (__asan_unpoison_memory_region != nullptr) {
    __asan_unpoison_memory_region(data, bytes);
  }
}

bool Discard(std::byte* data, size_t bytes) {
  return madvise(data, RoundUp(bytes, PageSize()), MADV_DONTNEED) == 0;
}

// The offset of the first page that is present.
std::optional<size_t> FirstTouched(std::byte* data, size_t bytes) {
  std::vector<unsigned char> pages(RoundUp(bytes, PageSize()) / PageSize());
  if (mincore(data, bytes, pages.data()) != 0) return std::nullopt;
  const auto touched = std::ranges::find_if(
      pages, [](unsigned char page) { return (page & 1) != 0; });
  if (touched == pages.end()) return std::nullopt;
  return (touched - pages.begin()) * PageSize();
}

class CheckedBacking final : public PagedBacking {
 public:
  explicit CheckedBacking(std::shared_ptr<PagedBacking> memory)
      : memory_(std::move(memory)), layout_(memory_->layout()) {
    // A touch of one block must not bring back the pages of its neighbours.
    madvise(layout_.base, layout_.capacity, MADV_NOHUGEPAGE);
  }

  // ASan's marks would outlive the mapping.
  ~CheckedBacking() override {
    for (size_t page = 0; page < marked_.size(); ++page) {
      if (marked_[page]) {
        Unpoison(layout_.base + page * layout_.page_size, layout_.page_size);
      }
    }
  }

  Layout layout() const override { return layout_; }

  absl::Status Commit(size_t offset, size_t bytes) override {
    TANDEM_RETURN_IF_ERROR(memory_->Commit(offset, bytes));
    Poison(layout_.base + offset, bytes);
    const size_t end_page = (offset + bytes) / layout_.page_size;
    marked_.resize(std::max(marked_.size(), end_page));
    std::fill(marked_.begin() + offset / layout_.page_size,
              marked_.begin() + end_page, true);
    return absl::OkStatus();
  }

  void Release(size_t offset, size_t bytes) override {
    memory_->Release(offset, bytes);
  }

 private:
  const std::shared_ptr<PagedBacking> memory_;
  const Layout layout_;
  std::vector<bool> marked_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Backing>> NewCheckedBacking(size_t capacity) {
  TANDEM_ASSIGN_OR_RETURN(auto memory, NewPrivateBacking(capacity));
  std::byte* const first_page = memory->layout().base;
  if (!Discard(first_page, 1) || FirstTouched(first_page, 1)) {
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
  std::vector<Future<>> others;
  std::vector<uint64_t> suspects;
  if (!device_.is_cpu()) {
    for (const auto& [stream_id, work] : device_.impl()->BusyStreams()) {
      if (std::ranges::count(uses, stream_id, &PendingUse::stream_id) > 0) {
        continue;
      }
      others.push_back(work);
      suspects.push_back(stream_id);
    }
  }
  auto judge = [self = shared_from_this(), block,
                suspects = std::move(suspects)](const absl::Status&) {
    const std::optional<size_t> offset = FirstTouched(block.data, block.bytes);
    if (!offset) return;
    const MutexLock lock(self->mutex_);
    self->verdict_.Update(FailedPrecondition(
        "a RecordStream is missing: block %d (%d bytes at %p, allocated on "
        "stream %d) was used after it was freed, in the page at offset %d; "
        "the streams that had work queued and were not recorded: %s",
        block.id, block.bytes, block.data, block.stream_id, *offset,
        absl::StrJoin(suspects, ", ")));
  };
  return JoinAll(recorded).OnReady(
      [block, others = std::move(others),
       judge = std::move(judge)](const absl::Status&) {
        Poison(block.data, RoundUp(block.bytes, PageSize()));
        if (others.empty() || !Discard(block.data, block.bytes)) {
          return Future<>();
        }
        return JoinAll(others).OnReady(judge);
      });
}

absl::Status StreamChecker::verdict() {
  const MutexLock lock(mutex_);
  return verdict_;
}

}  // namespace tandem::allocator
