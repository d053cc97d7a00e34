// Blocks in more than one process. CachingAllocator::Export is the other half.

#ifndef TANDEM_ALLOCATOR_SHARING_H_
#define TANDEM_ALLOCATOR_SHARING_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/core/device.h"
#include "tandem/core/storage.h"

namespace tandem::allocator {

// Holds a block, and lets other processes import it any number of times.
// Dropping the last copy ends that; what has been imported stays valid.
//
// A copyable, thread-safe handle.
class Offer {
 public:
  // A short line of text to give to Import. Any process of this user on this
  // host that learns it can read and write the block.
  const std::string& handle() const { return *handle_; }

 private:
  friend class Exporter;

  explicit Offer(std::shared_ptr<const std::string> handle)
      : handle_(std::move(handle)) {}

  std::shared_ptr<const std::string> handle_;  // Its deleter ends the offer.
};

// Maps the block behind an Offer's handle, for work on `stream`. That is on a
// GPU if the block is, and otherwise on the CPU or on host streams.
//
// The exporter does not reuse the block until the result has been dropped and
// its streams have passed, or this process has died. The result outlives the
// exporter. It costs each of the two processes one descriptor.
//
//   InvalidArgument   the handle is damaged, or the stream is on the wrong side
//   NotFound          the offer has ended, or the exporter has
//   DeadlineExceeded  the exporter did not answer within `timeout`
absl::StatusOr<Storage> Import(std::string_view handle,
                               const Stream& stream = {},
                               absl::Duration timeout = absl::Seconds(30));

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_SHARING_H_
