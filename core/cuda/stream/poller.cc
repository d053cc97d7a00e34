#include "tandem/core/cuda/stream/poller.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "tandem/core/deadline.h"
#include "tandem/core/futex.h"

namespace tandem::cuda {
namespace {

// Keeps pollers from calling the driver once the process has begun to exit. A
// poller holds `mutex` while it polls, so the exit handler waits for that.
struct ExitGuard {
  static ExitGuard& Get() {
    static ExitGuard& guard = []() -> ExitGuard& {
      // Exit handlers run in reverse order, and the driver has already
      // registered its own, so this one runs first.
      std::atexit([] {
        const MutexLock lock(Get().mutex);
        Get().exiting = true;
      });
      return *new ExitGuard;
    }();
    return guard;
  }

  Mutex mutex;
  bool exiting ABSL_GUARDED_BY(mutex) = false;
};

}  // namespace

absl::Duration PollInterval(absl::Duration waited) {
  return std::clamp(waited / 8, absl::Microseconds(10), absl::Milliseconds(1));
}

void Poller::Watch(Ref<internal::FutureState> state) {
  const MutexLock lock(mutex_);
  new_states_.push_back(std::move(state));
  if (!std::exchange(running_, true)) {
    thread_.Execute([this] { Run(); });
  } else if (new_states_.size() == 1) {
    wake_count_.fetch_add(1);
    tandem::internal::FutexWakeAll(wake_count_);
  }
}

void Poller::Run() {
  ExitGuard& guard = ExitGuard::Get();
  std::vector<Ref<internal::FutureState>> watched;
  Stopwatch since_change;
  while (true) {
    const uint32_t wake_count = wake_count_.load();
    {
      const MutexLock lock(mutex_);
      if (!new_states_.empty()) since_change = Stopwatch();
      for (auto& state : new_states_) watched.push_back(std::move(state));
      new_states_.clear();
      running_ = !watched.empty();
      if (!running_) return;
    }
    const Stopwatch poll_timer;
    {
      const MutexLock lock(guard.mutex);
      if (guard.exiting) break;
      const size_t finished = std::erase_if(watched, [](const auto& state) {
        state->Poll();
        return state->IsFinal();
      });
      if (finished > 0) since_change = Stopwatch();
    }
    if (watched.empty()) continue;
    // Sleep at least four times as long as the polls took, so that a long list
    // does not keep a core busy.
    tandem::internal::FutexWait(
        wake_count_, wake_count,
        Deadline::After(std::max(PollInterval(since_change.Elapsed()),
                                 4 * poll_timer.Elapsed())));
  }
  // The process is exiting. Keep the pending states reachable: each refers to
  // itself through its callbacks, so a leak checker would report it.
  const MutexLock lock(mutex_);
  new_states_.insert(new_states_.end(), watched.begin(), watched.end());
}

}  // namespace tandem::cuda
