#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_WATCHDOG_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_WATCHDOG_H_

#include <functional>
#include <set>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/autograd/distributed/wire/protocol.h"

namespace tandem::autograd::distributed {

// Detects workers that are still connected but do not answer, such as a stopped
// process.
//
// Its thread wakes four times per lease and pings each watched worker that has
// answered its previous ping. A ping that stays unanswered for four ticks is
// reported, and again after each further four. Counting ticks rather than
// elapsed time means that no lease expires when the whole job is suspended.
//
// Thread-compatible.
class Watchdog {
 public:
  // Both callbacks run on the watchdog's thread, and may destroy the watchdog.
  struct Callbacks {
    // Returns the ranks to ping. Called on every tick.
    std::function<std::set<int>()> watched;
    // Is told of a worker whose lease has expired, with an error that blames
    // it.
    std::function<void(int worker, const absl::Status& silence)> on_silent;
  };

  // Stops the thread, and joins it unless called on it.
  ~Watchdog();

  // Starts the thread, which pings through `client`. Call it once.
  absl::Status Start(const rpc::Client& client, absl::Duration lease,
                     Callbacks callbacks);

 private:
  Promise<> stop_;
  std::thread thread_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_WATCHDOG_H_
