#include "tandem/allocator/memory_resource.h"

#include <algorithm>
#include <cstdint>
#include <new>

#include "tandem/core/status.h"

// Each allocation's handle lies just before its bytes, so freeing looks nothing
// up.

namespace tandem::allocator {
namespace {

constexpr size_t kBlockAlignment = 64;
static_assert(sizeof(Storage) <= kBlockAlignment);

class OutOfMemory final : public std::bad_alloc {
 public:
  explicit OutOfMemory(const absl::Status& error)
      : message_(std::make_shared<std::string>(error.message())) {}
  const char* what() const noexcept override { return message_->c_str(); }

 private:
  std::shared_ptr<const std::string>
      message_;  // An exception's copy must not throw.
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
  // Moved out first, since dropping it frees the bytes that it lies in.
  Storage* handle = std::launder(static_cast<Storage*>(data) - 1);
  const Storage block = std::move(*handle);
  std::destroy_at(handle);
}

}  // namespace tandem::allocator
