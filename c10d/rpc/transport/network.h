#ifndef TANDEM_C10D_RPC_TRANSPORT_NETWORK_H_
#define TANDEM_C10D_RPC_TRANSPORT_NETWORK_H_

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "tandem/c10d/rpc/transport/link.h"
#include "tandem/core/deadline.h"
#include "tandem/core/executor.h"

namespace tandem::c10d::rpc::internal {

// An agent's links, and the I/O thread that waits for them with epoll. That
// thread reads every link, flushes those with queued output, and runs one
// timer.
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
    // Is called once when the link to `peer` has closed, after its last frame.
    virtual void OnClosed(int peer, const absl::Status& why) = 0;
    // Handles whatever has timed out, and returns when to be called next at the
    // latest.
    virtual Deadline OnTimer() = 0;

   protected:
    ~Listener() = default;
  };

  // Makes links of the connections in `mesh`, and starts the I/O thread. User
  // code that would run on that thread is sent to `callbacks` instead.
  absl::Status Start(Mesh& mesh, const Allocator& heap, Listener& listener,
                     Executor& callbacks);

  // Returns the link to `rank`, or null if that is this worker.
  Link* link(int rank) const { return links_[rank].get(); }

  // Makes the I/O thread call Listener::OnTimer soon.
  void Wake();

  // Joins the I/O thread and closes the links, without calling
  // Listener::OnClosed.
  void Stop();

 private:
  // Runs the I/O thread's event loop until Stop.
  void Run(Listener& listener);

  // Writes to and reads from the link to `peer`, for which epoll has reported
  // `events`. Closes the link on an error.
  void ServeLink(int peer, uint32_t events, Listener& listener);

  // False if a CPU quota leaves this worker less than a core, since polling
  // would use up time that the others need.
  bool busy_polls_ = true;
  Fd epoll_;
  Fd wake_;  // The eventfd that Wake writes to.
  std::vector<std::shared_ptr<Link>> links_;  // By rank; fixed after Start.
  // The I/O thread's buffer for Link::Receive.
  std::vector<char> scratch_ = std::vector<char>(size_t{64} << 10);
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_NETWORK_H_
