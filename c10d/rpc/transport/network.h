#ifndef TANDEM_C10D_RPC_TRANSPORT_NETWORK_H_
#define TANDEM_C10D_RPC_TRANSPORT_NETWORK_H_

#include <cstdint>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "tandem/c10d/net/connection/connector.h"
#include "tandem/c10d/rpc/transport/link.h"
#include "tandem/c10d/rpc/transport/roster.h"
#include "tandem/core/deadline.h"
#include "tandem/core/executor.h"

namespace tandem::c10d::rpc::internal {

// An agent's links, and the work of its I/O thread, which is the thread of the
// connector's event loop. That thread makes connections, reads every link,
// writes to those with queued output, and runs one timer.
//
// A thread that expects a frame soon may read a link itself, with Poll. So all
// that work is done under the dispatch lock, and "on the I/O thread" means,
// here and in the listener, on the thread that holds that lock.
//
// Thread-safe, but Start and Stop are each called once.
class Network {
 public:
  // Receives the network's events. Its methods run on the I/O thread, and must
  // not block.
  class Listener {
   public:
    // Handles a frame from rank `from`. Returning an error closes that link.
    virtual absl::Status OnFrame(int from, Frame frame) = 0;
    // Is called once when the link to `peer` ends, after its last frame. `why`
    // is Unavailable if the peer has hung up or no longer listens, and
    // DeadlineExceeded if the network does not reach it. Otherwise it is what
    // OnFrame returned or Disconnect was given.
    virtual void OnClosed(int peer, const absl::Status& why) = 0;
    // Is called when `peer` turns out not to listen any more. OnClosed follows
    // later, so that news of what became of the peer can arrive first.
    virtual void OnRefused(int peer) = 0;
    // Is called each time that this worker lacks the descriptor or the memory
    // to connect to `peer`. The link keeps its frames, and tries again.
    virtual void OnCannotConnect(int peer, const absl::Status& error) = 0;
    // Is called when the result of Unconfirmed may have changed.
    virtual void OnConfirmed() = 0;
    // Handles whatever has timed out, and returns when to be called next at the
    // latest.
    virtual Deadline OnTimer() = 0;

   protected:
    ~Listener() = default;
  };

  // Takes the connector of `roster`, and creates a link to each other worker,
  // with no connection yet. User code that would run on the I/O thread is sent
  // to `callbacks` instead.
  Network(Roster& roster, const Allocator& heap, Listener& listener,
          Executor& callbacks);

  // Begins to accept connections and to call the listener.
  void Start();

  // Blocks until this worker is connected to `neighbours`, each of which must
  // list it in a like call.
  absl::Status ConnectAll(absl::Span<const int> neighbours, Deadline deadline) {
    return connector_->ConnectAll(neighbours, net::Channel::kRpc, deadline);
  }

  // Returns the link to `rank`, or null if that is this worker.
  Link* link(int rank) const { return links_[rank].get(); }

  // Returns whether any link is connected or is connecting.
  bool HasLinksInUse() const;

  // Asks the peers to confirm that they have handled all the frames sent so
  // far, and returns a ticket for Unconfirmed. It opens no new link.
  uint64_t RequestConfirmation();

  // Returns the peers that have neither confirmed the frames sent before
  // `ticket`, nor been lost.
  std::vector<int> Unconfirmed(uint64_t ticket) const;

  // Ends the link to `peer`, which is known to be lost because of `why`. A
  // connected link gets a few seconds to end by itself, since the peer's last
  // frames may still be on their way.
  void Disconnect(int peer, const absl::Status& why);

  // Does the I/O thread's reading of the link to `peer` on the calling thread,
  // until `is_over` returns true or 100 microseconds have passed: see
  // Link::Poll. A frame that arrives meanwhile wakes no thread. Does nothing if
  // `peer` is not the rank of another worker.
  void Poll(int peer, absl::FunctionRef<bool()> is_over);

  // Runs `task` on the I/O thread, once `delay` has passed.
  void Post(Task task, absl::Duration delay = absl::ZeroDuration());

  // Makes the I/O thread call Listener::OnTimer soon.
  void Wake();

  // Joins the I/O thread, stops listening and closes the links, without calling
  // Listener::OnClosed.
  void Stop();

 private:
  // Holds the dispatch lock, and sends user code to `callbacks_`, while in
  // scope.
  class DispatchScope;

  // Reads from and writes to the link to `peer`, and ends it on an error. A
  // thread that `is_polling` reads only the link's ring.
  void ServeLink(int peer, bool is_polling);

  // All of the following methods need a DispatchScope.

  // Gives a new connection to its link, or deals with the failure to make it.
  void OnConnected(int peer, absl::StatusOr<Fd> socket);

  // Handles kConfirm and kConfirmed, and passes other frames to the listener.
  absl::Status OnFrame(int from, Frame frame);

  // Tells the listener and closes the link to `peer`, unless that has been
  // done.
  void EndLink(int peer, const absl::Status& why);

  // Calls Listener::OnTimer, and makes sure that it is called again in time.
  void RunTimer();

  // Ends the links whose data has gone unacknowledged for too long, and
  // schedules its own next call. Keepalive covers only idle connections.
  void CheckAcknowledgements();

  const std::unique_ptr<net::Connector> connector_;
  Listener& listener_;
  Executor& callbacks_;
  std::vector<std::shared_ptr<Link>> links_;  // By rank; constant.

  // The dispatch lock, and what it guards. It is taken before any other lock.
  Mutex dispatch_mutex_;
  std::vector<char> scratch_ = std::vector<char>(size_t{64} << 10);
  std::vector<bool> has_ended_;  // By rank: whether EndLink has run.
  std::set<int> tcp_peers_;      // Those whose links are connected by TCP.
  std::set<Deadline> timers_;    // When each posted call of RunTimer is due.

  mutable Mutex mutex_;
  uint64_t last_ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  // The ticket and the peer of each kConfirm that has not been answered.
  std::set<std::pair<uint64_t, int>> unconfirmed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_NETWORK_H_
