#ifndef TANDEM_ALLOCATOR_OPTIONS_H_
#define TANDEM_ALLOCATOR_OPTIONS_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/core/backing.h"
#include "tandem/core/device.h"
#include "tandem/core/device_memory.h"
#include "tandem/core/storage.h"

namespace tandem::allocator {

using ::tandem::MemoryKind;

// The settings of a CachingAllocator.
struct Options {
  // The most memory to reserve from the backing, for live and cached blocks
  // together. By default, all the memory that the device has, or on the host
  // what the container allows.
  std::optional<size_t> limit_bytes;

  // Which kind of the device's memory to use. With kPinned the allocator's
  // device is the CPU, and its memory is pinned only if the device given to
  // Create is a GPU.
  MemoryKind memory = MemoryKind::kDefault;

  // Your own source of memory, in place of `memory`. A backing can serve only
  // one allocator.
  std::shared_ptr<Backing> backing;

  // Every block starts at a multiple of this many bytes: a power of two from 64
  // to 4096. By default 64, or 256 on a GPU. A shareable block always takes
  // whole pages.
  std::optional<size_t> alignment;

  // How long a request may wait for streams to finish with freed memory before
  // it reports that it is out of memory. The timeout starts again after each
  // call to `on_pressure`.
  absl::Duration reclaim_timeout = absl::Seconds(30);

  // Called with the size of a request that would otherwise fail, so that the
  // program can free blocks or make another library give up memory. It is
  // called again for as long as it frees blocks and the request still does not
  // fit.
  //
  // The callback runs on the requesting thread, under no lock, and perhaps on
  // several threads at once. Allocations that it makes itself never call a
  // pressure callback. It must not own a handle to this allocator or to its
  // blocks: the reference cycle would keep both alive.
  std::function<void(size_t bytes)> on_pressure;

  // Makes the allocator a private pool for CUDA graphs: see
  // CachingAllocator::RouteCaptures. A pool serves only streams that are
  // capturing. It never returns memory to the backing, because the graphs use
  // their addresses each time they run. Keep the pool until the last of those
  // runs has finished.
  bool for_graphs = false;

  // Turns on a slow debugging mode that finds a missing Storage::RecordStream
  // on host streams: see CachingAllocator::CheckStreams. The mode also poisons
  // free memory for AddressSanitizer.
  bool check_streams = false;

  // If set, copies of this allocator's blocks and results that are computed
  // from them come from that allocator, which must be of the same device. Set
  // it for scarce memory that temporaries should stay out of.
  std::optional<Allocator> allocator_for_results;
};

namespace internal {

// Validates `options` and returns them with the limit, the backing and the
// alignment filled in. Marks the backing as used, so that no other allocator
// accepts it.
absl::StatusOr<Options> CompleteOptions(const Device& device, Options options);

}  // namespace internal
}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_OPTIONS_H_
