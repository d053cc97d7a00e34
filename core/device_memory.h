// How an allocator obtains the memory of a device.

#ifndef TANDEM_CORE_DEVICE_MEMORY_H_
#define TANDEM_CORE_DEVICE_MEMORY_H_

#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/core/backing.h"

namespace tandem {

// The kinds of memory that a device can give an allocator.
enum class MemoryKind {
  // Pages that are mapped on demand into one range of addresses. A device
  // without virtual memory management gives kSegments instead.
  kDefault,
  // Segments from the device's plain allocator, such as cudaMalloc.
  kSegments,
  // Memory whose blocks can be exported to other processes.
  kShareable,
  // Host memory that the device copies to and from without blocking the host.
  kPinned,
};

namespace internal {

// The memory of a device that has its own, such as a GPU. This interface lets
// the allocator use that memory without linking the device's driver.
//
// Thread-safe.
class DeviceMemory {
 public:
  // Returns the piece that starts at the given byte offset into a shared block.
  // The piece's descriptor is borrowed, and valid until the next call.
  using FetchPiece = absl::FunctionRef<absl::StatusOr<SharedPiece>(size_t)>;

  virtual ~DeviceMemory() = default;

  virtual size_t total_bytes() const = 0;

  // Returns the alignment, in bytes, that the device's own libraries expect of
  // an address.
  virtual size_t alignment() const = 0;

  // Creates a backing that supplies memory of the given kind. If it is a
  // PagedBacking, its range of addresses spans at least `capacity` bytes.
  virtual absl::StatusOr<std::shared_ptr<Backing>> NewBacking(
      MemoryKind kind, size_t capacity) = 0;

  // Maps a block of `bytes` bytes that a kShareable backing has shared, calling
  // `fetch` for each piece. The mapping lasts until the result is dropped.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> MapShared(
      size_t bytes, FetchPiece fetch) = 0;
};

}  // namespace internal
}  // namespace tandem

#endif  // TANDEM_CORE_DEVICE_MEMORY_H_
