#ifndef TANDEM_C10D_GLOO_TRANSPORT_MESH_H_
#define TANDEM_C10D_GLOO_TRANSPORT_MESH_H_

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/core/threading/mutex.h"

namespace gloo {
namespace rendezvous {
class Context;
}  // namespace rendezvous
namespace transport {
class UnboundBuffer;
}  // namespace transport
}  // namespace gloo

namespace tandem::c10d::gloo {

// Gloo's sends and receives, with every way in which it kills a process or
// hangs shut off. This is the only code that includes Gloo.
//
// Gloo's own collectives are not used. They keep buffers that cannot be
// aborted, so a rank that dies amid a transfer would go unnoticed until the
// timeout; and they kill the receiver if ranks disagree on a size.
//
// Callers keep three rules, each of which spares the process:
//   - A thread that posts blocks SIGPIPE.
//   - No send is longer than its receive.
//   - No rank posts to itself.
//
// Thread-safe.
class Mesh {
 private:
  struct Posting {
    void EndWait() const;

    std::unique_ptr<::gloo::transport::UnboundBuffer> buffer;
    int peer = 0;
    bool sends = false;
    absl::Status error;
    std::atomic<bool> awaited = false;
    Deadline grace = Deadline::Never();  // See Abandon.
  };

 public:
  // Messages of one pair and one slot match in order.
  enum class Slot : uint8_t { kCollectives, kTransfers, kSmall, kGoodbye };

  // A send or receive. It is awaited once, or never.
  using Ticket = std::list<Posting>::iterator;

  // Connects to all peers. `detector` supplies the cause if a peer fails
  // meanwhile.
  static absl::StatusOr<std::unique_ptr<Mesh>> Connect(
      BackendContext& context, const std::string& address,
      net::FailureDetector& detector);

  // Requires that no thread is in a call. No bytes are touched after it.
  ~Mesh();

  // Any error comes from Await.
  Ticket Send(int peer, Slot slot, Bytes bytes) {
    return Post(peer, slot, bytes, true);
  }
  Ticket Receive(int peer, Slot slot, Bytes bytes) {
    return Post(peer, slot, bytes, false);
  }

  // Returns false if it was interrupted, or the peer's connection has broken.
  // It changes the thread's scheduling policy, so only library threads call it.
  bool Await(Ticket ticket);

  // Ends every wait, now and later.
  void Interrupt();

  // Called now and then, it ends the waits for peers that have closed or ended.
  // Gloo does not notice that in the middle of a transfer, nor if a child of
  // the peer has inherited the socket.
  void Abandon(absl::FunctionRef<bool(int peer)> has_left);

  // Returns what Gloo said about the connection to `peer` if it broke, or OK.
  absl::Status ErrorOf(int peer) const;

 private:
  explicit Mesh(std::shared_ptr<::gloo::rendezvous::Context> context);

  Ticket Post(int peer, Slot slot, Bytes bytes, bool sends);

  const std::shared_ptr<::gloo::rendezvous::Context> context_;
  mutable Mutex mutex_;
  // A buffer that Gloo may still use stays here until the connections are
  // closed. Destroying it sooner would jam its pair.
  std::list<Posting> postings_ ABSL_GUARDED_BY(mutex_);
  std::vector<absl::Status> errors_ ABSL_GUARDED_BY(mutex_);  // By peer.
  bool interrupted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem::c10d::gloo

#endif  // TANDEM_C10D_GLOO_TRANSPORT_MESH_H_
