#ifndef TANDEM_C10D_RPC_TRANSPORT_LINK_H_
#define TANDEM_C10D_RPC_TRANSPORT_LINK_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tandem/allocator/backing/host_backing.h"
#include "tandem/c10d/net/connection/connector.h"
#include "tandem/c10d/rpc/transport/link_stream.h"
#include "tandem/c10d/rpc/wire/frame.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// The connection to one other worker. Frames arrive in the order of sending.
//
// A link starts with no socket, and asks the connector for one when it is first
// given a frame. Frames are queued until either worker's call gets through.
//
// A sending thread writes to the LinkStream itself. Whatever does not fit stays
// in a queue, which the I/O thread flushes when there is room. FlowControl
// bounds that queue.
//
// Between workers on one host, each direction has a pool of shared memory that
// the receiver has mapped. A blob allocated there is copied only once, into the
// pool, and its frame carries just the offset. The sender keeps the blob
// allocated until the receiver has dropped it and sent kFreeBlob.
//
// Each side offers its pool as soon as the link is connected, and uses it once
// the peer has answered that it is mapped. Until then, or if either worker
// lacks the means, blobs go through the stream. So nothing waits for a pool.
// The same goes for the stream's rings.
//
// Thread-safe, except that Attach, Receive, ReceiveFromRing, Flush,
// CheckAcknowledged and Close need Network's dispatch lock. `mutex_` guards the
// sending side.
class Link final : public BlobAllocator,
                   public std::enable_shared_from_this<Link> {
 public:
  enum class State { kUnused, kConnecting, kConnected, kClosed };

  using FrameHandler = absl::FunctionRef<absl::Status(Frame)>;

  struct Options {
    size_t max_frame_bytes;  // Bounds a received frame.
    size_t pool_bytes;
    Allocator heap;  // Allocates the blobs that are not in a pool.
  };

  // Creates an unused link to `peer`. Once it is connected, the loop of
  // `connector` runs `on_ready` whenever Flush or Receive has work to do.
  // `connector` must exist until Close.
  Link(net::Connector& connector, int peer, const Options& options,
       std::function<void()> on_ready);

  State state() const { return state_; }

  // Takes the link's connection, and starts to send the queued frames.
  absl::Status Attach(Fd socket);

  // Allocates a blob in the pool if there is one with space, or else on the
  // heap.
  absl::StatusOr<Storage> NewBlob(size_t bytes) override;

  // Sends or queues `frame`, and never blocks. If the peer has gone the frame
  // is dropped, and Receive reports the loss. If `connects` is false, an unused
  // link stays so, and keeps the frame in case the peer connects.
  void Send(Frame frame, bool connects = true);

  // Returns whether a request or a frame of reference counting has been sent
  // since the last call, and the link has not closed.
  bool TakeNeedsConfirmation();

  // Reads from the socket once, using `scratch` as a buffer, and then from the
  // ring if there is one. Passes each completed frame to `on_frame`. Returns
  // Unavailable if the peer has hung up, and DeadlineExceeded if its host is
  // silent. After any error, the link must be closed.
  absl::Status Receive(absl::Span<char> scratch, FrameHandler on_frame);

  // Works like Receive, but reads only the ring, for Poll.
  absl::Status ReceiveFromRing(FrameHandler on_frame);

  // Polls the ring until `is_over` returns true, for a tenth of a millisecond
  // at most, and calls `serve` whenever it has bytes. That must call
  // ReceiveFromRing. Meanwhile the peer does not wake the I/O thread. Returns
  // at once if there is no ring, or another thread is polling it.
  void Poll(absl::FunctionRef<bool()> is_over, absl::FunctionRef<void()> serve);

  // Writes as much of the queue as the stream accepts.
  void Flush();

  // Returns DeadlineExceeded if the peer's host has stopped acknowledging data.
  absl::Status CheckAcknowledged() const { return stream_.CheckAcknowledged(); }

  // Closes the socket and discards the queue. Later frames are dropped.
  void Close();

 private:
  class Pool;

  // An entry of the send queue: an encoded frame, a large body or an inline
  // blob.
  struct Chunk {
    std::string_view bytes() const {
      if (!text.empty()) return text;
      return {static_cast<const char*>(blob.data()), blob.size()};
    }

    std::string text;
    Storage blob;  // Used if `text` is empty.
    // Set for the link's own frames about pools and rings.
    std::optional<Kind> kind;
    Fd file;  // The ring of a kOfferRing.
  };

  // ControlChunk returns one of the link's own frames, which has only its
  // `kind`. SendControl queues it and starts to send it.
  static Chunk ControlChunk(Kind kind, Fd file = {});
  void SendControl(Kind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Returns the descriptor that travels with `chunk`, or -1.
  int DescriptorOf(const Chunk& chunk) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Creates this worker's pool and queues kOfferPool. Does nothing if it
  // cannot.
  void OfferPool() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Handles kOfferPool: maps the peer's pool if it can, and answers.
  void MapPeersPool();

  // Handles kOfferRing: switches to writing the peer's ring if it can.
  void UsePeersRing();

  // Tells the parser that `count` more bytes have arrived, and delivers the
  // frame if they complete one.
  absl::Status Parse(size_t count, FrameHandler on_frame);

  // Handles the frames about pools and rings itself. For any other frame,
  // points its pooled blobs into the peer's pool and passes it to `on_frame`.
  absl::Status DeliverFrame(Frame frame, FrameHandler on_frame);

  // Writes queued chunks until the stream is full. Has epoll report when the
  // socket is writable only while some remain to be written to it.
  void WriteSome() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  net::Connector& connector_;
  const int peer_;
  const bool is_local_;
  const size_t pool_bytes_;
  const Allocator heap_;
  const std::function<void()> on_ready_;

  // The dispatch lock guards these. The last two are the descriptor that came
  // with the latest offer, and the pool in which the peer allocates blobs.
  FrameParser parser_;
  Fd received_file_;
  std::shared_ptr<Mapping> peers_pool_;

  // Its writing side needs `mutex_`, and its reading side the dispatch lock.
  LinkStream stream_;

  // Only the thread that polls the stream uses this. Creating it reads files,
  // so that waits until it is needed.
  std::optional<BusyPoller> busy_poller_;

  // These change only under `mutex_`.
  std::atomic<State> state_ = State::kUnused;
  // Whether the stream has refused some of the queue.
  std::atomic<bool> has_backlog_ = false;
  // Whether the peer has mapped this worker's pool. From then on, that pool and
  // the allocator over it are constant, and need no lock.
  std::atomic<bool> is_pool_mapped_ = false;
  std::shared_ptr<Pool> pool_;
  std::optional<Allocator> pool_allocator_;

  Mutex mutex_;
  std::deque<Chunk> send_queue_ ABSL_GUARDED_BY(mutex_);

  // How many bytes of the first chunk have been written.
  size_t written_ ABSL_GUARDED_BY(mutex_) = 0;

  bool needs_confirmation_ ABSL_GUARDED_BY(mutex_) = false;

  // Whether the kernel refused to pass the pool's descriptor, because the user
  // had too many in flight. The next blob repeats the offer.
  bool must_offer_again_ ABSL_GUARDED_BY(mutex_) = false;

  // Whether the socket is registered for EPOLLOUT.
  bool awaits_writable_ ABSL_GUARDED_BY(mutex_) = false;

  // The pooled blobs that have been sent and not yet freed, by offset.
  absl::flat_hash_map<uint64_t, Storage> blobs_held_by_peer_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_LINK_H_
