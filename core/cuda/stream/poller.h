#ifndef TANDEM_CORE_CUDA_STREAM_POLLER_H_
#define TANDEM_CORE_CUDA_STREAM_POLLER_H_

#include <atomic>
#include <cstdint>
#include <vector>

#include "absl/time/time.h"
#include "tandem/core/executor.h"
#include "tandem/core/future_state.h"
#include "tandem/core/ref.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::cuda {

// How long to sleep before looking again at something that has been pending for
// `waited`. It adds at most an eighth to a wait, and at most a millisecond.
absl::Duration PollInterval(absl::Duration waited);

// Completes the futures that have a callback and perhaps no waiter, by polling.
// CUDA's own callbacks would not do: they stall their stream, and never come
// after a fault.
//
// Its thread starts on first use, and sleeps while it has nothing to watch. It
// stops when the process exits, before the driver is torn down.
//
// Thread-safe. It must never be destroyed.
class Poller {
 public:
  // Calls state->Poll() until it is final.
  void Watch(Ref<internal::FutureState> state);

 private:
  void Run();

  Mutex mutex_;
  std::vector<Ref<internal::FutureState>> arrivals_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<uint32_t> arrival_count_ = 0;  // What Run sleeps on.
  ThreadPool thread_{1};
};

}  // namespace tandem::cuda

#endif  // TANDEM_CORE_CUDA_STREAM_POLLER_H_
