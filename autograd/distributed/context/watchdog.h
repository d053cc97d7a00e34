#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_WATCHDOG_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_WATCHDOG_H_

#include <functional>
#include <set>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tandem/autograd/distributed/wire/protocol.h"

namespace tandem::autograd::distributed {

// Notices workers that are connected but do not answer. It pings those that are
// being watched, and an answer renews their lease. It counts its own ticks and
// not the time, so a job that is suspended as a whole loses nothing.
//
// Thread-compatible.
class Watchdog {
 public:
  // Both run on the watchdog's thread, and may destroy it.
  struct Callbacks {
    std::function<std::set<int>()> watched;
    std::function<void(int worker, const absl::Status& silence)> on_silent;
  };

  ~Watchdog();

  absl::Status Start(const rpc::Client& client, absl::Duration lease,
                     Callbacks callbacks);

 private:
  Promise<> stop_;
  std::thread thread_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_WATCHDOG_H_
