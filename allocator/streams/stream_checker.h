// The debugging mode behind Options::check_streams, which finds a missing
// Storage::RecordStream.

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

// Returns the backing that a StreamChecker needs: host memory in small pages,
// poisoned for AddressSanitizer until StreamChecker::MarkAllocated. Returns
// Unimplemented if this process cannot discard pages or see which are resident.
absl::StatusOr<std::shared_ptr<Backing>> NewCheckedBacking(size_t capacity);

// Finds work that touches a freed block from a stream that was not recorded on
// it. For each freed block it does this:
//
// 1. Waits for the block's recorded uses to finish.
// 2. Discards the block's pages, so that they are no longer resident.
// 3. Waits for the other streams of the device to finish the work that they
//    had queued when the block was freed.
// 4. Asks the kernel whether a page is resident again. If one is, something
//    has read or written it.
//
// The allocator withholds the block meanwhile. The check needs no signal
// handler, and a bad access does not crash.
//
// Thread-safe. The waits are callbacks on futures, so no thread blocks.
class StreamChecker : public std::enable_shared_from_this<StreamChecker> {
 public:
  // A block from NewCheckedBacking's memory. It shares no page with another
  // block.
  struct Block {
    std::byte* data;
    size_t bytes;
    uint64_t id;
    uint64_t stream_id;
  };

  explicit StreamChecker(Device device) : device_(std::move(device)) {}

  // Tells AddressSanitizer that a newly allocated block may be accessed.
  static void MarkAllocated(const std::byte* data, size_t bytes);

  // Starts to check a block that has just been freed with the recorded `uses`.
  // The block may be given out again once the returned future is final.
  Future<> Watch(const Block& block, const PendingUses& uses);

  // Returns the error for the first bad access that was found, or OK.
  absl::Status first_error();

 private:
  const Device device_;
  Mutex mutex_;
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_STREAMS_STREAM_CHECKER_H_
