#ifndef TANDEM_ALLOCATOR_MEMORY_RESOURCE_H_
#define TANDEM_ALLOCATOR_MEMORY_RESOURCE_H_

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <utility>

#include "absl/status/statusor.h"
#include "tandem/core/storage.h"

namespace tandem::allocator {

// Lets std::pmr containers take their memory from an Allocator.
//
// As that interface demands, a shortage throws std::bad_alloc, whose what() has
// the allocator's message. Each allocation takes 64 bytes more than it asks
// for, or its alignment if that is larger.
//
// Thread-safe. It must outlive the containers that use it.
class MemoryResource final : public std::pmr::memory_resource {
 public:
  // Containers know nothing of streams, so the allocator must be the CPU's.
  static absl::StatusOr<std::unique_ptr<MemoryResource>> Create(
      Allocator allocator);

 private:
  explicit MemoryResource(Allocator allocator)
      : allocator_(std::move(allocator)) {}

  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* data, size_t bytes, size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  const Allocator allocator_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_MEMORY_RESOURCE_H_
