#ifndef TANDEM_C10D_RPC_TRANSPORT_LINK_H_
#define TANDEM_C10D_RPC_TRANSPORT_LINK_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tandem/c10d/rpc/transport/mesh.h"
#include "tandem/c10d/rpc/wire/frame.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// The connection to one other worker. Frames arrive in the order of sending.
//
// A sending thread writes to the non-blocking socket itself. Whatever does not
// fit stays in a queue, which the I/O thread flushes when the socket is
// writable. FlowControl bounds that queue.
//
// Between workers on one host, each direction has a pool of shared memory that
// the receiver has mapped. A blob allocated there is copied only once, into the
// pool, and its frame carries just the offset. The sender keeps the blob
// allocated until the receiver has dropped it and sent kFreeBlob.
//
// Thread-safe, except that Receive, Flush and Close are for the I/O thread, or
// for use after it has ended. `mutex_` guards the sending side.
class Link final : public BlobAllocator,
                   public std::enable_shared_from_this<Link> {
 public:
  // Creates a link over `connection`, and adds its socket to `epoll` under
  // `tag`. `epoll` must stay open until Close. `limit` bounds the bytes of a
  // received frame, and `heap` allocates the blobs that are not in a pool.
  static absl::StatusOr<std::shared_ptr<Link>> Create(Connection connection,
                                                      size_t limit,
                                                      const Allocator& heap,
                                                      int epoll, uint64_t tag);

  // Allocates a blob in the pool if there is one with space, or else on the
  // heap.
  absl::StatusOr<Storage> NewBlob(size_t bytes) override;

  // Sends or queues `frame`, and never blocks. If the peer has gone the frame
  // is dropped, and Receive reports the loss.
  void Send(Frame frame);

  // Reads from the socket once, using `scratch` as a buffer, and passes each
  // completed frame to `on_frame`. Returns Unavailable if the peer has hung up.
  // After any error, the link must be closed.
  absl::Status Receive(absl::Span<char> scratch,
                       absl::FunctionRef<absl::Status(Frame)> on_frame);

  // Writes as much of the queue as the socket accepts.
  void Flush();

  // Closes the socket and discards the queue. Later frames are dropped.
  void Close();

 private:
  class Pool;

  // An entry of the send queue: an encoded frame, a large body or an inline
  // blob.
  struct Chunk {
    std::string text;
    Storage blob;  // Used if `text` is empty.
  };

  Link(Connection connection, size_t limit, const Allocator& heap, int epoll,
       uint64_t tag);

  // Handles kFreeBlob itself. For any other frame, points its pooled blobs into
  // the peer's pool and passes it to `on_frame`.
  absl::Status DeliverFrame(Frame frame,
                            absl::FunctionRef<absl::Status(Frame)> on_frame);

  // Writes queued chunks until the socket is full, and has epoll report when it
  // is writable only while some remain.
  void WriteSome() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Allocator heap_;
  const int epoll_;
  const uint64_t tag_;

  // The pool in which the peer allocates blobs, this worker's own pool, and the
  // allocator over the latter. All three are absent on a TCP link.
  const std::shared_ptr<Mapping> peers_pool_;
  std::shared_ptr<Pool> pool_;
  std::optional<Allocator> pool_allocator_;
  FrameParser parser_;  // Used only by the I/O thread.
  Fd socket_;           // Only Close changes it, under `mutex_`.

  Mutex mutex_;
  std::deque<Chunk> send_queue_ ABSL_GUARDED_BY(mutex_);

  // How many bytes of the first chunk have been written.
  size_t written_ ABSL_GUARDED_BY(mutex_) = 0;

  // Whether the socket is registered for EPOLLOUT.
  bool awaits_writable_ ABSL_GUARDED_BY(mutex_) = false;

  // The pooled blobs that have been sent and not yet freed, by offset.
  absl::flat_hash_map<uint64_t, Storage> blobs_held_by_peer_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_LINK_H_
