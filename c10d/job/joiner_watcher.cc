#include "tandem/c10d/job/joiner_watcher.h"

#include <utility>

#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d {

absl::StatusOr<std::unique_ptr<JoinerWatcher>> JoinerWatcher::Start(
    std::shared_ptr<Store> store, const JobKeys& keys) {
  constexpr absl::Duration kPollInterval = absl::Milliseconds(50);
  std::unique_ptr<JoinerWatcher> watcher(new JoinerWatcher());
  auto poll = [&has_joiners = watcher->has_joiners_, store = std::move(store),
               key = keys.Waiting(), stop = watcher->stop_.future(),
               kPollInterval] {
    do {
      // Unlike Check, a wait has a timeout of its own.
      has_joiners.store(CatchExceptions([&] {
                          return store->Wait({key}, absl::ZeroDuration());
                        }).ok());
    } while (!stop.WaitFor(kPollInterval));
  };
  TANDEM_ASSIGN_OR_RETURN(watcher->thread_,
                          StartThread("tandem-joiners", std::move(poll)));
  return watcher;
}

JoinerWatcher::~JoinerWatcher() {
  stop_.Set();
  if (thread_.joinable()) thread_.join();
}

}  // namespace tandem::c10d
