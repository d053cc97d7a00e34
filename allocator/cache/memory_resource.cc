// Implements allocator/memory_resource.h.
//
// The Storage handle that owns an allocation is kept inside the block, just
// before the bytes that the caller gets, so freeing needs no lookup table:
//
//   | padding | Storage | the caller's bytes |

#include "tandem/allocator/memory_resource.h"

#include <algorithm>
#include <cstdint>
#include <new>

#include "tandem/core/status.h"

namespace tandem::allocator {
namespace {

// The alignment that every Allocator guarantees, and so the least space that
// precedes the caller's bytes.
constexpr size_t kBlockAlignment = 64;
static_assert(sizeof(Storage) <= kBlockAlignment);

// A std::bad_alloc that carries the allocator's error message.
class OutOfMemory final : public std::bad_alloc {
 public:
  explicit OutOfMemory(const absl::Status& error)
      : message_(std::make_shared<std::string>(error.message())) {}
  const char* what() const noexcept override { return message_->c_str(); }

 private:
  // Shared, because copying an exception must not throw.
  std::shared_ptr<const std::string> message_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MemoryResource>> MemoryResource::Create(
    Allocator allocator) {
  if (!allocator.device().is_cpu()) {
    return InvalidArgument(
        "MemoryResource: the allocator is on %s, not the CPU",
        allocator.device().name());
  }
  return std::unique_ptr<MemoryResource>(
      new MemoryResource(std::move(allocator)));
}

void* MemoryResource::do_allocate(size_t bytes, size_t alignment) {
  alignment = std::max(alignment, kBlockAlignment);
  // The min keeps the sum from overflowing; such a request fails anyway.
  absl::StatusOr<Storage> block =
      allocator_.Allocate(std::min(bytes, SIZE_MAX - alignment) + alignment);
  if (!block.ok()) throw OutOfMemory(block.status());
  auto* start = static_cast<std::byte*>(block->data());
  std::byte* data =
      start + (alignment - reinterpret_cast<uintptr_t>(start) % alignment);
  new (data - sizeof(Storage)) Storage(*std::move(block));
  return data;
}

void MemoryResource::do_deallocate(void* data, size_t /*bytes*/,
                                   size_t /*alignment*/) {
  // Move the handle out first, since dropping it frees the bytes that it lies
  // in.
  Storage* handle = std::launder(static_cast<Storage*>(data) - 1);
  const Storage block = std::move(*handle);
  std::destroy_at(handle);
}

}  // namespace tandem::allocator
