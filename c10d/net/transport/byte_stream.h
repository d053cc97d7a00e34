#ifndef TANDEM_C10D_NET_TRANSPORT_BYTE_STREAM_H_
#define TANDEM_C10D_NET_TRANSPORT_BYTE_STREAM_H_

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d::net {

// An ordered stream of bytes to one peer, and one from it. No method blocks.
// Destroying it hangs up.
//
// Thread-compatible.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Write and Read move a prefix of `pieces`, and return its length, which may
  // be 0. The error Unavailable means that this direction has ended.
  virtual absl::StatusOr<size_t> Write(absl::Span<const iovec> pieces) = 0;
  virtual absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces) = 0;

  // Returns the epoll events of socket() that will show when a Write (if
  // `writes`) or a Read (if `reads`) could move bytes or has ended. The caller
  // tries once more before it sleeps.
  virtual uint32_t PrepareToSleep(bool writes, bool reads) = 0;
  virtual const Fd& socket() const = 0;

  // Returns whether the written bytes have left this host, or never will.
  virtual bool IsFlushed() const = 0;
};

// Returns the stream that is a connected TCP `socket`.
std::unique_ptr<ByteStream> NewTcpStream(Fd socket);

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_TRANSPORT_BYTE_STREAM_H_
