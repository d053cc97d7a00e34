// Where an allocator's memory comes from. To supply your own, derive from
// PagedBacking or SegmentBacking.

#ifndef TANDEM_CORE_BACKING_H_
#define TANDEM_CORE_BACKING_H_

#include <atomic>
#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tandem {

// Memory that another process can map from a descriptor, which is only lent.
struct SharedPiece {
  int fd;
  size_t offset;
  size_t bytes;
};

// An allocator takes and returns memory one call at a time. A call may block,
// and requests that the cache can serve go on meanwhile. It must not call
// back into the allocator, and one that returns memory must not throw.
// Destroying a backing returns all its memory.
class Backing {
 public:
  virtual ~Backing() = default;

  // The size of the pages that it can share; zero if it cannot. Constant.
  virtual size_t share_unit() const { return 0; }

  // Calls `send` with as many of the first of these bytes as one descriptor
  // holds. They are whole units, and have memory. Thread-safe.
  virtual absl::Status Share(
      const std::byte* /*data*/, size_t /*bytes*/,
      absl::FunctionRef<absl::Status(const SharedPiece&)> /*send*/) {
    return absl::UnimplementedError("this backing cannot share its memory");
  }

  // For an allocator: returns whether it is the first to ask. Thread-safe.
  bool Claim() { return !claimed_.test_and_set(); }

 private:
  friend class PagedBacking;
  friend class SegmentBacking;

  Backing() = default;

  std::atomic_flag claimed_;
};

// A fixed range of addresses, behind which memory is put and taken away a page
// at a time. This kind wastes least, since any unused page can be returned.
class PagedBacking : public Backing {
 public:
  struct Layout {
    std::byte* base;   // Aligned to at least 4096, and to share_unit().
    size_t capacity;   // A multiple of page_size.
    size_t page_size;  // A power of two.
  };

  // Constant, and so thread-safe.
  virtual Layout layout() const = 0;

  // Puts memory behind whole pages that have none; or fails and changes
  // nothing.
  virtual absl::Status Commit(size_t offset, size_t bytes) = 0;

  // Takes the memory away from whole pages that have it.
  virtual void Release(size_t offset, size_t bytes) = 0;
};

// A source like malloc: it chooses the addresses, and takes back only whole
// segments.
class SegmentBacking : public Backing {
 public:
  // Every segment's size is a multiple of this.
  static constexpr size_t kUnit = size_t{2} << 20;

  // The address must meet the allocator's alignment.
  virtual absl::StatusOr<std::byte*> Allocate(size_t bytes) = 0;

  // The allocator calls it for every segment before it destroys the backing.
  virtual void Free(std::byte* data, size_t bytes) = 0;
};

}  // namespace tandem

#endif  // TANDEM_CORE_BACKING_H_
