// The checking mode: Options::check_streams.

#ifndef TANDEM_ALLOCATOR_STREAMS_STREAM_CHECKER_H_
#define TANDEM_ALLOCATOR_STREAMS_STREAM_CHECKER_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/allocator/streams/stream_order.h"
#include "tandem/core/backing.h"
#include "tandem/core/device.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::allocator {

// Host memory in small pages, which ASan takes for freed until it is marked as
// allocated.
absl::StatusOr<std::shared_ptr<Backing>> NewCheckedBacking(size_t capacity);

// Finds work that touches a freed block from a stream that was not recorded.
//
// Once a block's recorded uses have ended, its pages are discarded. It is then
// withheld until every stream of the device has passed the moment at which it
// was freed. If the kernel has had to bring a page back by then, something read
// or wrote it. That needs no signal handler, and nothing crashes.
//
// Thread-safe.
class StreamChecker : public std::enable_shared_from_this<StreamChecker> {
 public:
  // A block of a checked backing, which has its pages to itself.
  struct Block {
    std::byte* data;
    size_t bytes;
    uint64_t id;
    uint64_t stream_id;
  };

  explicit StreamChecker(Device device) : device_(std::move(device)) {}

  static void MarkAllocated(const std::byte* data, size_t bytes);

  // Watches a block that has just been freed with `uses`. It may be given out
  // again once the result is final.
  Future<> Watch(const Block& block, const PendingUses& uses);

  // The first miss that was found.
  absl::Status verdict();

 private:
  const Device device_;
  Mutex mutex_;
  absl::Status verdict_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_STREAMS_STREAM_CHECKER_H_
