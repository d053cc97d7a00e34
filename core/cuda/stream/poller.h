#ifndef TANDEM_CORE_CUDA_STREAM_POLLER_H_
#define TANDEM_CORE_CUDA_STREAM_POLLER_H_

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "tandem/core/executor.h"
#include "tandem/core/future_state.h"
#include "tandem/core/ref.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {

// Returns how long to sleep before the next poll of something that has been
// pending for `waited`: an eighth of that, within 10 microseconds and 1
// millisecond.
absl::Duration PollInterval(absl::Duration waited);

// Polls futures on a thread of its own, so that those with a callback become
// final even if no thread waits for them. CUDA's own callbacks would not do:
// they stall their stream, and never come after a fault.
//
// Watch adds a future to `new_states_`, from which Run moves it to a list of
// its own. The thread sleeps while it has nothing to watch. It stops polling
// when the process exits, before the driver is torn down.
//
// A stream finishes its work in order, so a round of polls covers the oldest
// pending future of each stream. Futures are not always watched in the order of
// their work, so it also covers a fixed number of the others, in turn.
//
// Thread-safe. A Poller must never be destroyed.
class Poller {
 public:
  // Starts the poller's thread. It must succeed before Watch is called.
  absl::Status StartThread() { return thread_.StartFirstThread(); }

  // Has the poller's thread call state->Poll() repeatedly until `state` is
  // final. `stream` identifies the stream that its work is on.
  void Watch(Ref<internal::FutureState> state, const void* stream);

 private:
  // A stream, and a future of work on it.
  using Entry = std::pair<const void*, Ref<internal::FutureState>>;
  class WatchList;

  // Polls the watched futures, and returns when none is left or the process
  // exits.
  void Run();

  Mutex mutex_;
  std::vector<Entry> new_states_ ABSL_GUARDED_BY(mutex_);
  // Whether a call to Run is queued or under way.
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  // The futex on which Run sleeps between polls. Watch increments it to end
  // that sleep.
  std::atomic<uint32_t> wake_count_ = 0;
  ThreadPool thread_{1};
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_STREAM_POLLER_H_
