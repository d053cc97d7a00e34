// Memory files and mappings.

#ifndef TANDEM_CORE_OS_MEMORY_H_
#define TANDEM_CORE_OS_MEMORY_H_

#include <cstddef>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/os/fd.h"

namespace tandem {

size_t PageSize();

// RoundDown and RoundUp round `value` to a multiple of `unit`, which must be a
// power of two.
constexpr size_t RoundDown(size_t value, size_t unit) {
  return value & ~(unit - 1);
}
constexpr size_t RoundUp(size_t value, size_t unit) {
  return RoundDown(value + unit - 1, unit);
}

// Creates a nameless file in memory (a memfd), which is freed with its last
// descriptor or mapping, after `kill -9` too. It takes memory only where it is
// written. Its size is sealed, so that no process can make another fault by
// shrinking it. `label` shows in /proc.
absl::StatusOr<Fd> CreateMemoryFile(const char* label, size_t bytes);

// Asks the kernel to place the whole pages of `memory`, a shared mapping of a
// memory file, on the calling thread's NUMA node. That is where they would go
// if this thread touched them first, but it holds whichever process does, and
// allocates nothing yet. Does nothing where the kernel does not allow it.
void PreferLocalNumaNode(absl::Span<std::byte> memory);

// Owns a range of mapped addresses. Move-only.
class Mapping {
 public:
  // Reserves private addresses, with no access and no memory behind them, that
  // start at a multiple of `alignment`.
  static absl::StatusOr<Mapping> Reserve(size_t bytes, size_t alignment);

  // Maps all of a memory file, shared, for reading and writing. The mapping is
  // left out of core dumps, which would otherwise fill in the file's holes.
  static absl::StatusOr<Mapping> OfFile(int fd);

  // Works like OfFile, and keeps `file` open for MakePrivateInChild.
  static absl::StatusOr<Mapping> OfOwnedFile(Fd file);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)),
        file_(std::move(other.file_)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(file_, other.file_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  // Replaces the `bytes` bytes at `offset` in this mapping with those at
  // `file_offset` in the memory file `fd`, shared, for reading and writing.
  // Both ranges are whole pages.
  absl::Status Overlay(size_t offset, int fd, size_t file_offset,
                       size_t bytes) const;

  // Keeps the writes of a child made by fork from reaching the given whole
  // pages. The mapping must be from OfOwnedFile. Thread-safe.
  void MakePrivateInChild(size_t offset, size_t bytes) const;

 private:
  Mapping(void* data, size_t size)
      : data_(static_cast<std::byte*>(data)), size_(size) {}

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  Fd file_;  // Set by OfOwnedFile.
};

}  // namespace tandem

#endif  // TANDEM_CORE_OS_MEMORY_H_
