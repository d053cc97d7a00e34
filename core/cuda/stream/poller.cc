#include "tandem/core/cuda/stream/poller.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "tandem/core/deadline.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/futex.h"

namespace tandem::cuda {
namespace {

// Keeps pollers from calling the driver once the process has begun to exit. A
// poller holds `mutex` while it polls, so the exit handler waits for that.
struct ExitGuard {
  ExitGuard() {
    // Exit handlers run in reverse order, and the driver has already registered
    // its own, so this one runs first.
    std::atexit([] {
      ExitGuard& guard = ProcessSingleton<ExitGuard>();
      const MutexLock lock(guard.mutex);
      guard.exiting = true;
    });
  }

  Mutex mutex;
  bool exiting ABSL_GUARDED_BY(mutex) = false;
};

}  // namespace

absl::Duration PollInterval(absl::Duration waited) {
  return std::clamp(waited / 8, absl::Microseconds(10), absl::Milliseconds(1));
}

// The pending futures that Run has taken over, by stream and then oldest first.
class Poller::WatchList {
 public:
  using Map = std::multimap<const void*, Ref<internal::FutureState>>;

  const Map& entries() const { return entries_; }

  // Makes one round of polls, and drops the futures that are final. Returns
  // whether there were any.
  bool PollRound() {
    const size_t size_before = entries_.size();
    const bool polls_all = size_before <= kPolledInTurn;
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      if (!PollAndDrop(entry) && !polls_all) {
        next = entries_.upper_bound(entry->first);
      }
    }
    for (size_t i = 0; !polls_all && i < kPolledInTurn && !entries_.empty();) {
      if (turn_ == entries_.end()) turn_ = entries_.begin();
      if (!PollAndDrop(turn_++)) ++i;
    }
    return entries_.size() < size_before;
  }

  // Polls a new future, since an event may be waiting for that to be recorded,
  // and adds it unless it is final.
  void PollAndAdd(Entry entry) {
    PollAndDrop(entries_.insert(std::move(entry)));
  }

 private:
  // How many pending futures a round polls besides each stream's oldest.
  static constexpr size_t kPolledInTurn = 64;

  // Polls a future. If it is then final, erases it and returns true.
  bool PollAndDrop(Map::iterator entry) {
    entry->second->Poll();
    if (!entry->second->IsFinal()) return false;
    if (entry == turn_) ++turn_;
    entries_.erase(entry);
    return true;
  }

  Map entries_;
  // The future whose turn is next.
  Map::iterator turn_ = entries_.end();
};

void Poller::Watch(Ref<internal::FutureState> state, const void* stream) {
  const MutexLock lock(mutex_);
  new_states_.emplace_back(stream, std::move(state));
  if (!std::exchange(running_, true)) {
    thread_.Execute([this] { Run(); });
  } else if (new_states_.size() == 1) {
    wake_count_.fetch_add(1);
    tandem::internal::FutexWakeAll(wake_count_);
  }
}

void Poller::Run() {
  ExitGuard& guard = ProcessSingleton<ExitGuard>();
  WatchList watched;
  std::vector<Entry> arrivals;
  Stopwatch since_change;
  while (true) {
    const uint32_t wake_count = wake_count_.load();
    {
      const MutexLock lock(mutex_);
      if (!new_states_.empty()) since_change = Stopwatch();
      arrivals.swap(new_states_);
      running_ = !arrivals.empty() || !watched.entries().empty();
      if (!running_) return;
    }
    const Stopwatch poll_timer;
    {
      const MutexLock lock(guard.mutex);
      if (guard.exiting) break;
      if (watched.PollRound()) since_change = Stopwatch();
      for (Entry& entry : arrivals) watched.PollAndAdd(std::move(entry));
      arrivals.clear();
    }
    if (watched.entries().empty()) continue;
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
  new_states_.insert(new_states_.end(), arrivals.begin(), arrivals.end());
  new_states_.insert(new_states_.end(), watched.entries().begin(),
                     watched.entries().end());
}

}  // namespace tandem::cuda
