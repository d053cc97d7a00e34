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
  // Pages behind one growing range of addresses, where the device has that;
  // otherwise as kSegments.
  kDefault,
  // Segments from the device's plain allocator, such as cudaMalloc.
  kSegments,
  // Memory whose blocks can be exported to other processes.
  kShareable,
  // Host memory that the device copies to and from without blocking the host.
  kPinned,
};

namespace internal {

// The memory of a device. Through it, code that links no driver can use one.
//
// Thread-safe.
class DeviceMemory {
 public:
  // Returns the piece that starts at an offset into a shared block. Its
  // descriptor is lent until the next call.
  using FetchPiece = absl::FunctionRef<absl::StatusOr<SharedPiece>(size_t)>;

  virtual ~DeviceMemory() = default;

  virtual size_t total_bytes() const = 0;

  // What the device's own libraries expect of an address.
  virtual size_t alignment() const = 0;

  // A paged backing gets at least `capacity` addresses.
  virtual absl::StatusOr<std::shared_ptr<Backing>> NewBacking(
      MemoryKind kind, size_t capacity) = 0;

  // Maps `bytes` that a kShareable backing holds, until the result is dropped.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> MapShared(
      size_t bytes, FetchPiece fetch) = 0;
};

}  // namespace internal
}  // namespace tandem

#endif  // TANDEM_CORE_DEVICE_MEMORY_H_
