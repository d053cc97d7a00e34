// Backings in host memory. Their capacity costs addresses, not memory.

#ifndef TANDEM_ALLOCATOR_BACKING_HOST_BACKING_H_
#define TANDEM_ALLOCATOR_BACKING_HOST_BACKING_H_

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/backing.h"
#include "tandem/core/device.h"
#include "tandem/core/device_memory.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"

namespace tandem::allocator {

// The size of a huge page on x86-64, and on Arm with 4 KiB pages.
inline constexpr size_t kHostPageSize = size_t{2} << 20;

// The memory of `device`, which may be the host's.
::tandem::internal::DeviceMemory& MemoryOf(const Device& device);

// Memory of this process alone, in huge pages where the kernel allows.
absl::StatusOr<std::shared_ptr<PagedBacking>> NewPrivateBacking(
    size_t capacity);

// Memory in one nameless file, which other processes can map from its
// descriptor. Its blocks cannot be exported, so that Detach cuts off no one but
// those.
class SharedBacking final : public PagedBacking {
 public:
  static absl::StatusOr<std::shared_ptr<SharedBacking>> Create(size_t capacity);

  SharedBacking(Fd file, Mapping mapping)
      : file_(std::move(file)), mapping_(std::move(mapping)) {}

  // An offset in the file is the same offset from layout().base.
  int fd() const { return file_.get(); }

  Layout layout() const override {
    return {mapping_.data(), mapping_.size(), kHostPageSize};
  }
  absl::Status Commit(size_t offset, size_t bytes) override;
  void Release(size_t offset, size_t bytes) override;

  // Replaces whole system pages with private zeros for good, so that nothing
  // another process writes from now on can reach them. Thread-safe.
  absl::Status Detach(size_t offset, size_t bytes);

 private:
  Fd file_;
  Mapping mapping_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_BACKING_HOST_BACKING_H_
