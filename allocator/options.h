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

namespace tandem::allocator {

using ::tandem::MemoryKind;

// For CachingAllocator::Create.
struct Options {
  // The most memory to hold from the backing. By default, as much as the device
  // has.
  std::optional<size_t> limit_bytes;

  // Which of the device's memory to use. With kPinned the result is an
  // allocator for the CPU; on a device that is no GPU, one of ordinary memory.
  MemoryKind memory = MemoryKind::kDefault;

  // Memory of your own instead. It must serve no other allocator.
  std::shared_ptr<Backing> backing;

  // Every block starts at a multiple of this: a power of two from 64 to 4096.
  // By default 64, or 256 on a GPU. A shareable block takes whole pages.
  std::optional<size_t> alignment;

  // How long a request may wait for streams to finish with freed memory before
  // it reports that there is none; and again after each `on_pressure`.
  absl::Duration reclaim_timeout = absl::Seconds(30);

  // Is given the size of a request that would otherwise fail, so that it can
  // free blocks or make another library give up memory. It runs again for as
  // long as it frees blocks that prove too few. It runs on the requesting
  // thread and under no lock, perhaps on several threads at once. Its own
  // allocations call no such callback. It must not own a handle to this
  // allocator or its blocks, which would then keep each other alive.
  std::function<void(size_t bytes)> on_pressure;

  // Makes it a private pool for CUDA graphs. It serves only streams that are
  // capturing, and keeps all its memory, which the graphs use each time they
  // run. Keep it until the last of those runs has ended.
  bool for_graphs = false;

  // A slow mode for finding a missed RecordStream on host streams: see
  // CachingAllocator::CheckStreams. It also marks free memory for ASan.
  bool check_streams = false;
};

namespace internal {

// Checks `options` and fills in the limit, the backing and the alignment.
absl::StatusOr<Options> CompleteOptions(const Device& device, Options options);

}  // namespace internal
}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_OPTIONS_H_
