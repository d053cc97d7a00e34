#include "tandem/autograd/distributed/context/watchdog.h"

#include <utility>
#include <vector>

#include "tandem/c10d/fault.h"
#include "tandem/core/threading/thread.h"

namespace tandem::autograd::distributed {
namespace {

constexpr int kTicksInALease = 4;

struct Ping {
  Future<> answer;
  int ticks = 0;  // For which it has been awaited.
};

void KeepWatch(const rpc::Client& client, absl::Duration lease,
               const Watchdog::Callbacks& callbacks, const Future<>& stop) {
  std::vector<Ping> pings(client.size());
  while (!stop.WaitFor(lease / kTicksInALease)) {
    for (const int worker : callbacks.watched()) {
      if (worker == client.rank()) continue;
      Ping& ping = pings[worker];
      if (ping.answer.IsReady()) {
        ping = {Ask(client, {absl::InfiniteDuration()}, worker, kPing)};
      } else if (++ping.ticks % kTicksInALease == 0) {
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
  TANDEM_ASSIGN_OR_RETURN(thread_,
                          StartThread(
                              "tandem-lease",
                              [client, lease, callbacks = std::move(callbacks),
                               stop = stop_.future()] {
                                KeepWatch(client, lease, callbacks, stop);
                              }));
  return absl::OkStatus();
}

}  // namespace tandem::autograd::distributed
