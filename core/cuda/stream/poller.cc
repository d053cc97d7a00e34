#include "tandem/core/cuda/stream/poller.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "tandem/core/deadline.h"
#include "tandem/core/futex.h"

namespace tandem::cuda {
namespace {

// Keeps pollers out of the driver once the process exits.
struct ExitGuard {
  static ExitGuard& Get() {
    static ExitGuard& guard = []() -> ExitGuard& {
      // The driver registered its own handler earlier, so that runs later.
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
  arrivals_.push_back(std::move(state));
  if (!std::exchange(running_, true)) {
    thread_.Execute([this] { Run(); });
  } else if (arrivals_.size() == 1) {
    arrival_count_.fetch_add(1);
    tandem::internal::FutexWakeAll(arrival_count_);
  }
}

void Poller::Run() {
  ExitGuard& guard = ExitGuard::Get();
  std::vector<Ref<internal::FutureState>> watched;
  Stopwatch since_change;
  while (true) {
    const uint32_t arrival_count = arrival_count_.load();
    {
      const MutexLock lock(mutex_);
      if (!arrivals_.empty()) since_change = Stopwatch();
      for (auto& state : arrivals_) watched.push_back(std::move(state));
      arrivals_.clear();
      running_ = !watched.empty();
      if (!running_) return;
    }
    const Stopwatch round;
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
    // A long list must not keep a core busy.
    tandem::internal::FutexWait(
        arrival_count_, arrival_count,
        Deadline::After(std::max(PollInterval(since_change.Elapsed()),
                                 4 * round.Elapsed())));
  }
  // Each refers to itself through its callbacks, and would show as a leak.
  const MutexLock lock(mutex_);
  arrivals_.insert(arrivals_.end(), watched.begin(), watched.end());
}

}  // namespace tandem::cuda
