#include "tandem/allocator/backing/host_backing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <utility>

#include "tandem/allocator/backing/on_demand_backing.h"
#include "tandem/core/fork/shared_resources.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {
namespace {

// Rounds `capacity` up to a multiple of kHostPageSize. Fails if it is zero or
// larger than any address space.
absl::StatusOr<size_t> RoundCapacityToPages(size_t capacity) {
  constexpr size_t kMaxCapacity = size_t{1} << 56;
  if (capacity == 0 || capacity > kMaxCapacity) {
    return InvalidArgument(
        "a backing's capacity must be from 1 to 2^56 bytes, not %d", capacity);
  }
  return RoundUp(capacity, kHostPageSize);
}

// Puts memory behind a part of a memory file. Doing so before the first access
// makes a shortage an error here, instead of a SIGBUS later.
absl::Status AllocateFilePages(int fd, size_t offset, size_t bytes) {
  if (TEMP_FAILURE_RETRY(fallocate(fd, 0, static_cast<off_t>(offset),
                                   static_cast<off_t>(bytes))) == 0) {
    return absl::OkStatus();
  }
  return SystemError("fallocate");
}

// Anonymous memory, for MemoryKind::kDefault. Committing makes pages
// accessible, and the kernel supplies them when they are first touched.
class PrivateBacking final : public PagedBacking {
 public:
  explicit PrivateBacking(Mapping mapping) : mapping_(std::move(mapping)) {
    madvise(mapping_.data(), mapping_.size(), MADV_HUGEPAGE);
  }

  Layout layout() const override {
    return {mapping_.data(), mapping_.size(), kHostPageSize};
  }

  absl::Status Commit(size_t offset, size_t bytes) override {
    std::byte* const pages = mapping_.data() + offset;
    if (mprotect(pages, bytes, PROT_READ | PROT_WRITE) != 0) {
      return SystemError("mprotect");
    }
    // The pages count towards `ulimit -d` only now that they are writable.
    absl::Status status = CheckMemoryAvailable(0, "the allocator");
    if (!status.ok()) mprotect(pages, bytes, PROT_NONE);
    return status;
  }

  // Discards the pages but leaves them accessible: every change of protection
  // would split the mapping, and the kernel limits a process's mappings.
  void Release(size_t offset, size_t bytes) override {
    madvise(mapping_.data() + offset, bytes, MADV_DONTNEED);
  }

 private:
  Mapping mapping_;
};

// Segments from the C library's heap, for MemoryKind::kSegments.
class HeapSegments final : public SegmentBacking {
 public:
  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    void* data = std::aligned_alloc(kUnit, bytes);
    if (data == nullptr) return SystemError("aligned_alloc");
    return static_cast<std::byte*>(data);
  }

  void Free(std::byte* data, size_t /*bytes*/) override { std::free(data); }
};

// Segments that can be exported, for MemoryKind::kShareable. Each segment is a
// memory file of its own, so an importer that outlives this process keeps one
// segment alive, and not all of the allocator's memory.
class ShareableSegments final : public SegmentBacking {
 public:
  absl::StatusOr<std::byte*> Allocate(size_t bytes) override {
    // Refuse what cannot fit, or the kernel would hand out pages until it had
    // to kill a process.
    if (bytes > UsableMemoryBytes()) {
      return ResourceExhausted("the host has only %d bytes for this process",
                               UsableMemoryBytes());
    }
    TANDEM_ASSIGN_OR_RETURN(Fd file, CreateMemoryFile("tandem-blocks", bytes));
    TANDEM_RETURN_IF_ERROR(AllocateFilePages(file.get(), 0, bytes));
    TANDEM_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(file.get()));
    std::byte* const data = mapping.data();
    const MutexLock lock(mutex_);
    segments_.emplace(data, Segment{std::move(file), std::move(mapping)});
    return data;
  }

  void Free(std::byte* data, size_t /*bytes*/) override {
    const MutexLock lock(mutex_);
    segments_.erase(data);
  }

  size_t share_unit() const override { return PageSize(); }

  absl::Status Share(
      const std::byte* data, size_t bytes,
      absl::FunctionRef<absl::Status(const SharedPiece&)> send) override {
    const MutexLock lock(mutex_);
    // Find the segment that contains `data`. No block spans two segments.
    const auto& [start, segment] = *std::prev(segments_.upper_bound(data));
    return send({segment.file.get(), static_cast<size_t>(data - start), bytes});
  }

 private:
  struct Segment {
    Fd file;
    Mapping mapping;
  };

  Mutex mutex_;
  // By start address. The exporter's thread reads it in Share.
  std::map<const std::byte*, Segment> segments_ ABSL_GUARDED_BY(mutex_);
};

// The DeviceMemory of the CPU and of host streams.
class HostMemory final : public ::tandem::internal::DeviceMemory {
 public:
  size_t total_bytes() const override { return UsableMemoryBytes(); }
  size_t alignment() const override { return 64; }

  absl::StatusOr<std::shared_ptr<Backing>> NewBacking(
      MemoryKind kind, size_t capacity) override {
    if (kind == MemoryKind::kSegments) return std::make_shared<HeapSegments>();
    if (kind == MemoryKind::kShareable) {
      return std::make_shared<ShareableSegments>();
    }
    TANDEM_ASSIGN_OR_RETURN(capacity, RoundCapacityToPages(capacity));
    if (std::shared_ptr<Backing> on_demand = NewOnDemandBacking(capacity)) {
      return on_demand;
    }
    return NewPrivateBacking(capacity);
  }

  absl::StatusOr<std::shared_ptr<std::byte>> MapShared(
      size_t bytes, FetchPiece fetch) override {
    TANDEM_ASSIGN_OR_RETURN(Mapping reserved,
                            Mapping::Reserve(bytes, PageSize()));
    const auto mapping = std::make_shared<Mapping>(std::move(reserved));
    for (size_t offset = 0; offset < bytes;) {
      TANDEM_ASSIGN_OR_RETURN(const SharedPiece piece, fetch(offset));
      TANDEM_RETURN_IF_ERROR(
          mapping->Overlay(offset, piece.fd, piece.offset, piece.bytes));
      offset += piece.bytes;
    }
    return std::shared_ptr<std::byte>(mapping, mapping->data());
  }
};

}  // namespace

::tandem::internal::DeviceMemory& MemoryOf(const Device& device) {
  static HostMemory& host = *new HostMemory;
  return device.has_host_memory() ? host : *device.impl()->memory();
}

absl::StatusOr<std::shared_ptr<PagedBacking>> NewPrivateBacking(
    size_t capacity) {
  TANDEM_ASSIGN_OR_RETURN(capacity, RoundCapacityToPages(capacity));
  TANDEM_ASSIGN_OR_RETURN(Mapping mapping,
                          Mapping::Reserve(capacity, kHostPageSize));
  return std::make_shared<PrivateBacking>(std::move(mapping));
}

absl::StatusOr<std::shared_ptr<SharedBacking>> SharedBacking::Create(
    size_t capacity) {
  TANDEM_ASSIGN_OR_RETURN(capacity, RoundCapacityToPages(capacity));
  TANDEM_ASSIGN_OR_RETURN(Fd file, CreateMemoryFile("tandem-pool", capacity));
  std::unique_ptr<PagedBacking> on_demand =
      NewOnDemandBacking(capacity, file.get());
  Mapping mapping;
  if (on_demand == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(mapping, Mapping::OfFile(file.get()));
  }
  return std::make_shared<SharedBacking>(std::move(file), std::move(mapping),
                                         std::move(on_demand));
}

SharedBacking::SharedBacking(Fd file, Mapping mapping,
                             std::unique_ptr<PagedBacking> on_demand)
    : file_(std::move(file)),
      mapping_(std::move(mapping)),
      on_demand_(std::move(on_demand)) {}

SharedBacking::~SharedBacking() {
  const Layout whole = SharedBacking::layout();
  SharedResources::RemoveMapping(whole.base, whole.capacity);
}

absl::Status SharedBacking::Commit(size_t offset, size_t bytes) {
  if (on_demand_ != nullptr) {
    TANDEM_RETURN_IF_ERROR(on_demand_->Commit(offset, bytes));
  }
  absl::Status status = AllocateFilePages(fd(), offset, bytes);
  if (!status.ok()) {
    Release(offset, bytes);
    return status;
  }
  const MutexLock lock(mutex_);
  SharedResources::AddMapping(layout().base + offset, bytes, fd(), offset);
  for (const absl::Span<std::byte> detached : detached_) {
    SharedResources::RemoveMapping(detached.data(), detached.size());
  }
  return absl::OkStatus();
}

void SharedBacking::Release(size_t offset, size_t bytes) {
  SharedResources::RemoveMapping(layout().base + offset, bytes);
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(offset), static_cast<off_t>(bytes));
  if (const MutexLock lock(mutex_); !detached_.empty()) {
    // Detached pages are no longer part of the file, so discard them
    // separately. They stay mapped, or the next Commit would share them again.
    madvise(layout().base + offset, bytes, MADV_DONTNEED);
  } else if (on_demand_ != nullptr) {
    on_demand_->Release(offset, bytes);
  }
}

absl::Status SharedBacking::Detach(size_t offset, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  const MutexLock lock(mutex_);
  detached_.emplace_back(layout().base + offset, bytes);
  SharedResources::RemoveMapping(layout().base + offset, bytes);
  if (mmap(layout().base + offset, bytes, PROT_READ | PROT_WRITE,
           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
           0) == MAP_FAILED) {
    return SystemError("cannot detach shared pages");
  }
  return absl::OkStatus();
}

}  // namespace tandem::allocator
