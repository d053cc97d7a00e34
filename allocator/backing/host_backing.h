// The backings that supply host memory. A backing's capacity costs only
// addresses: memory is used when pages are committed.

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

// The unit in which host backings commit memory: the size of a huge page on
// x86-64, and on Arm with 4 KiB pages.
inline constexpr size_t kHostPageSize = size_t{2} << 20;

// Returns the source of backings for `device`: the host's for the CPU and for
// host streams, and otherwise the device's own.
::tandem::internal::DeviceMemory& MemoryOf(const Device& device);

// Returns a backing of at least `capacity` bytes that only this process can
// access. It uses huge pages where the kernel allows.
absl::StatusOr<std::shared_ptr<PagedBacking>> NewPrivateBacking(
    size_t capacity);

// A backing in one memory file (memfd), all of which another process can map
// from its descriptor.
//
// Its blocks cannot be exported with CachingAllocator::Export. Detach therefore
// affects only the processes that were given the descriptor.
class SharedBacking final : public PagedBacking {
 public:
  // Creates and maps a file of at least `capacity` bytes.
  static absl::StatusOr<std::shared_ptr<SharedBacking>> Create(size_t capacity);

  SharedBacking(Fd file, Mapping mapping)
      : file_(std::move(file)), mapping_(std::move(mapping)) {}

  // Returns the file's descriptor, which the backing owns. An offset in the
  // file equals the offset from layout().base.
  int fd() const { return file_.get(); }

  Layout layout() const override {
    return {mapping_.data(), mapping_.size(), kHostPageSize};
  }
  absl::Status Commit(size_t offset, size_t bytes) override;
  void Release(size_t offset, size_t bytes) override;

  // Permanently replaces the given bytes with private zeros, so that no later
  // write by another process can reach them. They must be whole system pages.
  // Thread-safe.
  absl::Status Detach(size_t offset, size_t bytes);

 private:
  Fd file_;
  Mapping mapping_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_BACKING_HOST_BACKING_H_
