#include "tandem/autograd/distributed/context/watchdog.h"

#include <utility>
#include <vector>

#include "tandem/c10d/fault.h"
#include "tandem/core/threading/thread.h"

namespace tandem::autograd::distributed {
namespace {

constexpr int kTicksPerLease = 4;

// The latest ping to one worker.
struct Ping {
  Future<> answer;  // Ready if no ping is outstanding.
  int ticks = 0;    // How many ticks the answer has been awaited.
};

// Runs the watchdog's thread until `stop` is ready. It uses nothing of the
// Watchdog object, which a callback may destroy.
void PingUntilStopped(const rpc::Client& client, absl::Duration lease,
                      const Watchdog::Callbacks& callbacks,
                      const Future<>& stop) {
  std::vector<Ping> pings(client.size());
  while (!stop.WaitFor(lease / kTicksPerLease)) {
    for (const int worker : callbacks.watched()) {
      if (worker == client.rank()) continue;
      Ping& ping = pings[worker];
      if (ping.answer.IsReady()) {
        ping = {ControlCall(client, {absl::InfiniteDuration()}, worker, kPing)};
      } else if (++ping.ticks % kTicksPerLease == 0) {
        callbacks.on_silent(
            worker, c10d::Blame(DeadlineExceeded(
                                    "%s has not answered for its lease of %s",
                                    client.names()[worker],
                                    absl::FormatDuration(lease)),
                                {worker}));
      }
    }
  }
}

}  // namespace

Watchdog::~Watchdog() {
  stop_.Set();
  if (thread_.joinable()) JoinUnlessSelf(thread_);
}

absl::Status Watchdog::Start(const rpc::Client& client, absl::Duration lease,
                             Callbacks callbacks) {
  TANDEM_ASSIGN_OR_RETURN(
      thread_, StartThread(
                   "tandem-lease",
                   [client, lease, callbacks = std::move(callbacks),
                    stop = stop_.future()] {
                     PingUntilStopped(client, lease, callbacks, stop);
                   }));
  return absl::OkStatus();
}

}  // namespace tandem::autograd::distributed
