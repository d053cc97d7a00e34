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

// The connection to one worker. Frames arrive in the order of their sending.
//
// A sender writes to the socket itself, and leaves to the I/O thread only what
// does not fit. On one host a blob is made in a pool that the peer has mapped,
// so it is copied once. It stays lent until the peer drops it.
//
// Thread-safe, but Receive, Flush and Close are for the I/O thread.
class Link final : public BlobAllocator,
                   public std::enable_shared_from_this<Link> {
 public:
  // It adds the socket to `epoll`, which must outlive Close, under `tag`.
  static absl::StatusOr<std::shared_ptr<Link>> Create(Connection connection,
                                                      size_t limit,
                                                      const Allocator& heap,
                                                      int epoll, uint64_t tag);

  absl::StatusOr<Storage> NewBlob(size_t bytes) override;

  // Never blocks. If the peer has gone the frame is dropped, and Receive will
  // say so.
  void Send(Frame frame);

  // The bytes that wait for the socket.
  size_t backlog() const;

  // Reads some of what has come, through `scratch`. Unavailable means a
  // hang-up.
  absl::Status Receive(absl::Span<char> scratch,
                       absl::FunctionRef<absl::Status(Frame)> take);
  void Flush();
  void Close();

 private:
  class Pool;

  // Bytes on their way.
  struct Piece {
    std::string text;
    Storage blob;  // If there is no text.
  };

  Link(Connection connection, size_t limit, const Allocator& heap, int epoll,
       uint64_t tag);

  absl::Status Admit(Frame frame, absl::FunctionRef<absl::Status(Frame)> take);
  void WriteSome() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Allocator heap_;
  const int epoll_;
  const uint64_t tag_;
  const std::shared_ptr<Mapping> peers_pool_;
  std::shared_ptr<Pool> pool_;
  std::optional<Allocator> pooled_;
  FrameParser parser_;
  Fd socket_;  // Only Close changes it, under the lock.

  mutable Mutex mutex_;
  std::deque<Piece> pieces_ ABSL_GUARDED_BY(mutex_);
  size_t written_ ABSL_GUARDED_BY(mutex_) = 0;  // Of the first.
  size_t backlog_ ABSL_GUARDED_BY(mutex_) = 0;
  bool awaits_room_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_map<uint64_t, Storage> lent_
      ABSL_GUARDED_BY(mutex_);  // By offset.
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_LINK_H_
