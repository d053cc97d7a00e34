// A backing is the source from which a caching allocator takes its memory. To
// supply your own, derive from PagedBacking or SegmentBacking.

#ifndef TANDEM_CORE_BACKING_H_
#define TANDEM_CORE_BACKING_H_

#include <atomic>
#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tandem {

// A range of a file that another process can map. The descriptor is borrowed:
// whoever receives a SharedPiece must not close it.
struct SharedPiece {
  int fd;
  size_t offset;
  size_t bytes;
};

// The base of the two kinds of backing.
//
// An allocator makes one call at a time to take or return memory. Such a call
// may block; meanwhile the allocator still serves requests from its cache. A
// call must not call back into the allocator or fork, and a call that returns
// memory must not throw. Destroying a backing returns all its memory.
class Backing {
 public:
  virtual ~Backing() = default;

  // Returns the size in bytes of the pages that this backing can share with
  // other processes, or zero if it cannot share. The value must not change.
  virtual size_t share_unit() const { return 0; }

  // Shares the start of the `bytes` bytes at `data`: calls `send` with the
  // longest prefix that a single descriptor covers. The range consists of whole
  // share units and has memory behind it. Thread-safe.
  virtual absl::Status Share(
      const std::byte* /*data*/, size_t /*bytes*/,
      absl::FunctionRef<absl::Status(const SharedPiece&)> /*send*/) {
    return absl::UnimplementedError("this backing cannot share its memory");
  }

  // Returns whether a child made by fork gets a copy of this backing's memory,
  // instead of sharing it with its parent. If not, the allocator refuses to
  // work in a child. The value must not change.
  virtual bool is_copied_by_fork() const { return share_unit() == 0; }

  // Marks this backing as belonging to an allocator, and returns false if it
  // already did. An allocator calls this when it is created, so that no two use
  // one backing. Thread-safe.
  bool Claim() { return !claimed_.test_and_set(); }

 private:
  friend class PagedBacking;
  friend class SegmentBacking;

  Backing() = default;

  std::atomic_flag claimed_;
};

// A fixed range of addresses, in which memory is committed and released a page
// at a time. This kind of backing wastes least, since any unused page can be
// returned.
class PagedBacking : public Backing {
 public:
  // Where the range is, and how it is divided. Sizes are in bytes.
  struct Layout {
    std::byte* base;   // Aligned to at least 4096, and to share_unit().
    size_t capacity;   // A multiple of page_size.
    size_t page_size;  // A power of two.
  };

  // Returns the same value on every call, and so is thread-safe.
  virtual Layout layout() const = 0;

  // Puts memory behind the whole pages at `offset` from the base, which have
  // none. On failure it changes nothing.
  virtual absl::Status Commit(size_t offset, size_t bytes) = 0;

  // Takes the memory away from the whole pages at `offset` from the base, which
  // are all committed.
  virtual void Release(size_t offset, size_t bytes) = 0;
};

// A backing that works like malloc: it chooses the addresses of the segments
// that it hands out, and takes back only whole segments.
class SegmentBacking : public Backing {
 public:
  // Every segment's size is a multiple of this.
  static constexpr size_t kUnit = size_t{2} << 20;

  // Returns a new segment, whose address must meet the allocator's alignment.
  virtual absl::StatusOr<std::byte*> Allocate(size_t bytes) = 0;

  // Takes back a segment from Allocate. The allocator frees every segment
  // before it destroys the backing.
  virtual void Free(std::byte* data, size_t bytes) = 0;
};

}  // namespace tandem

#endif  // TANDEM_CORE_BACKING_H_
