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

// An agent's links, and the one thread that reads them.
//
// Thread-safe, but Start and Stop are each called once.
class Network {
 public:
  // It is called on that thread, and must not block.
  class Listener {
   public:
    // An error ends the link.
    virtual absl::Status OnFrame(int from, Frame frame) = 0;
    // It comes once, after the link's last frame.
    virtual void OnClosed(int peer, const absl::Status& why) = 0;
    // Returns when to call it again at the latest.
    virtual Deadline OnTime() = 0;

   protected:
    ~Listener() = default;
  };

  // Whatever would run the user's code on that thread goes to `callbacks`.
  absl::Status Start(Mesh& mesh, const Allocator& heap, Listener& listener,
                     Executor& callbacks);

  // Null for this worker itself.
  Link* link(int rank) const { return links_[rank].get(); }

  // Has OnTime called soon.
  void Wake();

  // Ends the thread and the links. The listener hears nothing of that.
  void Stop();

 private:
  void Run(Listener& listener);

  Fd epoll_;
  Fd wake_;
  std::vector<std::shared_ptr<Link>> links_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_NETWORK_H_
