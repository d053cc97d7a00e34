#ifndef TANDEM_ALLOCATOR_BACKING_H_
#define TANDEM_ALLOCATOR_BACKING_H_

#include <cstddef>

#include "absl/status/status.h"

namespace tandem::allocator {

// The third layer: a fixed range of addresses, behind which memory is put and
// taken away a page at a time.
//
// An allocator makes one call at a time, under its lock, so an implementation
// must not call back into it. Destroying a backing returns all its memory.
class Backing {
 public:
  struct Layout {
    std::byte* base;   // Aligned to at least 4096.
    size_t capacity;   // A multiple of page_size.
    size_t page_size;  // A power of two.
  };

  virtual ~Backing() = default;

  // Constant, and so thread-safe.
  virtual Layout layout() const = 0;

  // Puts memory behind whole pages that have none; or fails and changes
  // nothing.
  virtual absl::Status Commit(size_t offset, size_t bytes) = 0;

  // Takes the memory away from whole pages that have it.
  virtual void Release(size_t offset, size_t bytes) = 0;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_BACKING_H_
