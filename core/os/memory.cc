#include "tandem/core/os/memory.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cstdint>

#include "tandem/core/fork/shared_resources.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem {

size_t PageSize() { return static_cast<size_t>(getpagesize()); }

void PreferLocalNumaNode(absl::Span<std::byte> memory) {
  std::bitset<1024> nodes;  // The most that Linux supports.
  unsigned node = 0;
  const size_t begin =
      RoundUp(reinterpret_cast<uintptr_t>(memory.begin()), PageSize());
  const size_t end =
      RoundDown(reinterpret_cast<uintptr_t>(memory.end()), PageSize());
  if (begin >= end || getcpu(nullptr, &node) != 0 || node >= nodes.size()) {
    return;
  }
  nodes.set(node);
  // The kernel reads one bit fewer than it is told.
  syscall(SYS_mbind, begin, end - begin, MPOL_PREFERRED, &nodes,
          nodes.size() + 1, 0);
}

absl::StatusOr<Fd> CreateMemoryFile(const char* label, size_t bytes) {
  // Beyond this limit, ftruncate would raise SIGXFSZ and kill the process.
  if (bytes > MaxFileBytes()) {
    return ResourceExhausted(
        "cannot make a memory file of %d bytes: ulimit -f allows %d", bytes,
        MaxFileBytes());
  }
  TANDEM_ASSIGN_OR_RETURN(
      Fd file,
      Fd::FromCall(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING),
                   "memfd_create"));
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS,
            F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return SystemError(
        absl::StrFormat("cannot make a memory file of %d bytes", bytes));
  }
  return file;
}

absl::StatusOr<Mapping> Mapping::Reserve(size_t bytes, size_t alignment) {
  // Map `alignment` extra bytes, and unmap those on either side of the aligned
  // range. A size that would wrap around must fail as any other huge one does.
  const size_t padded = std::min(bytes, SIZE_MAX - alignment) + alignment;
  void* start = mmap(nullptr, padded, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    return SystemError(
        absl::StrFormat("cannot reserve %d bytes of addresses", bytes));
  }
  const auto address = reinterpret_cast<uintptr_t>(start);
  const size_t skipped = RoundUp(address, alignment) - address;
  std::byte* aligned = static_cast<std::byte*>(start) + skipped;
  if (skipped > 0) munmap(start, skipped);
  munmap(aligned + bytes, alignment - skipped);
  Mapping mapping(aligned, bytes);
  TANDEM_RETURN_IF_ERROR(CheckMemoryAvailable(0, "a range of addresses"));
  return mapping;
}

absl::StatusOr<Mapping> Mapping::OfFile(int fd) {
  struct stat file_info = {};
  if (fstat(fd, &file_info) != 0) return SystemError("fstat of a memory file");
  const auto bytes = static_cast<size_t>(file_info.st_size);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_NORESERVE, fd, 0);
  if (data == MAP_FAILED) {
    return SystemError(
        absl::StrFormat("cannot map %d bytes of shared memory", bytes));
  }
  madvise(data, bytes, MADV_DONTDUMP);
  Mapping mapping(data, bytes);
  TANDEM_RETURN_IF_ERROR(CheckMemoryAvailable(0, "shared memory"));
  return mapping;
}

absl::Status Mapping::Overlay(size_t offset, int fd, size_t file_offset,
                              size_t bytes) const {
  struct stat file_info = {};
  if (fstat(fd, &file_info) != 0) return SystemError("fstat of a memory file");
  const auto file_bytes = static_cast<size_t>(file_info.st_size);
  if (offset > size_ || bytes > size_ - offset || file_offset > file_bytes ||
      bytes > file_bytes - file_offset) {
    return InvalidArgument(
        "%d bytes at %d of a file of %d do not fit at %d of a mapping of %d",
        bytes, file_offset, file_bytes, offset, size_);
  }
  if (mmap(data_ + offset, bytes, PROT_READ | PROT_WRITE,
           MAP_SHARED | MAP_FIXED, fd,
           static_cast<off_t>(file_offset)) == MAP_FAILED) {
    return SystemError(
        absl::StrFormat("cannot map %d bytes of shared memory", bytes));
  }
  return absl::OkStatus();
}

absl::StatusOr<Mapping> Mapping::OfOwnedFile(Fd file) {
  TANDEM_ASSIGN_OR_RETURN(Mapping mapping, OfFile(file.get()));
  mapping.file_ = std::move(file);
  return mapping;
}

void Mapping::MakePrivateInChild(size_t offset, size_t bytes) const {
  SharedResources::AddMapping(data_ + offset, bytes, file_.get(), offset);
}

Mapping::~Mapping() {
  if (data_ == nullptr) return;
  if (file_.is_open()) SharedResources::RemoveMapping(data_, size_);
  // Close first, so that the file's pages are not freed under the lock that
  // closing takes.
  file_ = Fd();
  munmap(data_, size_);
}

}  // namespace tandem
