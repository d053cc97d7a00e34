// Shares blocks between the processes of one host. The owner of a block calls
// CachingAllocator::Export and sends the Offer's handle to another process,
// which passes it to Import.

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

// Keeps an exported block alive, and lets other processes import it any number
// of times. Dropping the last copy ends the offer: later imports fail, and
// earlier ones stay valid.
//
// A copyable, thread-safe handle.
class Offer {
 public:
  // Returns the short line of text to give to Import. Treat it as a secret: any
  // process of this user on this host that learns it can read and write the
  // block.
  const std::string& handle() const { return *handle_; }

 private:
  friend class Exporter;

  explicit Offer(std::shared_ptr<const std::string> handle)
      : handle_(std::move(handle)) {}

  // Shared by the copies of this Offer. Its deleter ends the offer.
  std::shared_ptr<const std::string> handle_;
};

// Maps the block that an Offer's `handle` names into this process, for work on
// `stream`. The stream must be on a GPU if the block is, and otherwise on the
// CPU or on host streams.
//
// The exporter does not reuse the block until the returned Storage has been
// dropped and the work queued on it has finished, or this process has died. The
// Storage stays valid if the exporter exits. Each import costs both processes
// one file descriptor.
//
//   InvalidArgument   the handle is damaged, or only one of the block and the
//                     stream is on a GPU
//   NotFound          the offer has ended, or the exporter has exited
//   DeadlineExceeded  the exporter did not answer within `timeout`
absl::StatusOr<Storage> Import(std::string_view handle,
                               const Stream& stream = {},
                               absl::Duration timeout = absl::Seconds(30));

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_SHARING_H_
