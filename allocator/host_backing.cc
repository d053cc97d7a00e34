#include "tandem/allocator/host_backing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

absl::StatusOr<size_t> WholePages(size_t capacity) {
  constexpr size_t kMaxCapacity = size_t{1} << 56;
  if (capacity == 0 || capacity > kMaxCapacity) {
    return InvalidArgument(
        "a backing's capacity must be from 1 to 2^56 bytes, not %d", capacity);
  }
  return RoundUp(capacity, kHostPageSize);
}

class PrivateBacking final : public Backing {
 public:
  explicit PrivateBacking(Mapping mapping) : mapping_(std::move(mapping)) {
    madvise(mapping_.data(), mapping_.size(), MADV_HUGEPAGE);
  }

  Layout layout() const override {
    return {mapping_.data(), mapping_.size(), kHostPageSize};
  }

  absl::Status Commit(size_t offset, size_t bytes) override {
    if (mprotect(mapping_.data() + offset, bytes, PROT_READ | PROT_WRITE) ==
        0) {
      return absl::OkStatus();
    }
    return SystemError("mprotect");
  }

  // The pages stay accessible: every change of protection would split the
  // mapping, and a process may have only so many.
  void Release(size_t offset, size_t bytes) override {
    madvise(mapping_.data() + offset, bytes, MADV_DONTNEED);
  }

 private:
  Mapping mapping_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Backing>> NewPrivateBacking(size_t capacity) {
  TANDEM_ASSIGN_OR_RETURN(capacity, WholePages(capacity));
  TANDEM_ASSIGN_OR_RETURN(Mapping mapping,
                          Mapping::Reserve(capacity, kHostPageSize));
  return std::make_shared<PrivateBacking>(std::move(mapping));
}

absl::StatusOr<std::shared_ptr<SharedBacking>> SharedBacking::Create(
    size_t capacity) {
  TANDEM_ASSIGN_OR_RETURN(capacity, WholePages(capacity));
  TANDEM_ASSIGN_OR_RETURN(Fd file, CreateMemoryFile("tandem-pool", capacity));
  TANDEM_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(file.get()));
  return std::make_shared<SharedBacking>(std::move(file), std::move(mapping));
}

absl::Status SharedBacking::Commit(size_t offset, size_t bytes) {
  // Taking the pages now makes a shortage an error here, not a SIGBUS later.
  if (TEMP_FAILURE_RETRY(fallocate(fd(), 0, static_cast<off_t>(offset),
                                   static_cast<off_t>(bytes))) == 0) {
    return absl::OkStatus();
  }
  return SystemError("fallocate");
}

void SharedBacking::Release(size_t offset, size_t bytes) {
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(offset), static_cast<off_t>(bytes));
  madvise(mapping_.data() + offset, bytes,
          MADV_DONTNEED);  // For detached pages.
}

absl::Status SharedBacking::Detach(size_t offset, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  if (mmap(mapping_.data() + offset, bytes, PROT_READ | PROT_WRITE,
           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
           0) == MAP_FAILED) {
    return SystemError("cannot detach shared pages");
  }
  return absl::OkStatus();
}

}  // namespace tandem::allocator
