// The backings that supply host memory. A backing's capacity costs only
// addresses: memory is used when pages are committed. Under `ulimit -v`, so are
// the addresses: see on_demand_backing.h.

#ifndef TANDEM_ALLOCATOR_BACKING_HOST_BACKING_H_
#define TANDEM_ALLOCATOR_BACKING_HOST_BACKING_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/backing.h"
#include "tandem/core/device.h"
#include "tandem/core/device_memory.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {

// The unit in which host backings commit memory: the size of a huge page on
// x86-64, and on Arm with 4 KiB pages.
inline constexpr size_t kHostPageSize = size_t{2} << 20;

// Returns the source of backings for `device`: the host's for the CPU and for
// host streams, and otherwise the device's own.
::tandem::internal::DeviceMemory& MemoryOf(const Device& device);

// Returns a backing of at least `capacity` bytes that only this process can
// access. It uses huge pages where the kernel allows, and reserves all of its
// addresses at once, even under `ulimit -v`.
absl::StatusOr<std::shared_ptr<PagedBacking>> NewPrivateBacking(
    size_t capacity);

// A backing in one memory file (memfd), all of which another process can map
// from its descriptor.
//
// Its blocks cannot be exported with CachingAllocator::Export. Detach therefore
// affects only the processes that were given the descriptor.
class SharedBacking final : public PagedBacking {
 public:
  // Creates a backing in a file of at least `capacity` bytes.
  static absl::StatusOr<std::shared_ptr<SharedBacking>> Create(size_t capacity);

  // Takes a `mapping` of the whole file, or else a backing that maps its pages
  // `on_demand`.
  SharedBacking(Fd file, Mapping mapping,
                std::unique_ptr<PagedBacking> on_demand);
  ~SharedBacking() override;

  // Returns the file's descriptor, which the backing owns. An offset in the
  // file equals the offset from layout().base.
  int fd() const { return file_.get(); }

  Layout layout() const override {
    if (on_demand_ != nullptr) return on_demand_->layout();
    return {mapping_.data(), mapping_.size(), kHostPageSize};
  }
  bool is_copied_by_fork() const override { return false; }
  absl::Status Commit(size_t offset, size_t bytes) override;
  void Release(size_t offset, size_t bytes) override;

  // Permanently replaces the given bytes with private zeros, so that no later
  // write by another process can reach them. They must be whole system pages,
  // and committed. Thread-safe.
  absl::Status Detach(size_t offset, size_t bytes);

 private:
  const Fd file_;
  const Mapping mapping_;
  const std::unique_ptr<PagedBacking> on_demand_;
  Mutex mutex_;
  // The ranges that have been given to Detach.
  std::vector<absl::Span<std::byte>> detached_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_BACKING_HOST_BACKING_H_
