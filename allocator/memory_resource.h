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
// As std::pmr demands, a failed allocation throws std::bad_alloc, whose what()
// is the allocator's error message. Each allocation has an overhead of 64
// bytes, or of its alignment if that is larger.
//
// Thread-safe. The resource must outlive the containers that use it.
class MemoryResource final : public std::pmr::memory_resource {
 public:
  // Creates a resource over `allocator`. Containers know nothing of streams, so
  // it returns InvalidArgument unless the allocator's device is the CPU.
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
