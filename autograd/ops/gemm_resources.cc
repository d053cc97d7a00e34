#include "tandem/autograd/ops/gemm_resources.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include "tandem/core/deadline.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"
#include "tandem/core/threading/thread.h"

// Weak, so that they are null where oneDNN was built without OpenMP.
extern "C" [[gnu::weak]] int omp_get_max_threads();
extern "C" [[gnu::weak]] void omp_set_num_threads(int threads);
extern "C" [[gnu::weak]] int omp_pause_resource_all(int kind);

namespace tandem::autograd {
namespace {

// A product of fewer multiplications takes a microsecond or two on one thread.
constexpr double kMinParallelMultiplications = 1 << 16;

// What oneDNN may allocate for its code, and for the buffers of each thread. On
// AVX2 it was measured to take 6 MiB and 2 MiB.
constexpr size_t kCodeBytes = size_t{16} << 20;
constexpr size_t kBufferBytes = size_t{4} << 20;

// The most threads that the system has granted to the calling thread's
// products. OpenMP keeps a set of threads for each thread that calls it.
thread_local int granted_threads = 1;

// Makes every later fork first end the forking thread's OpenMP threads. In a
// child, GNU OpenMP would otherwise wait for them for ever. Both processes
// start new ones when they next need them.
void EndOpenMpThreadsAtFork() {
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    if (omp_pause_resource_all == nullptr) return;
    constexpr int kPauseSoft = 1;  // OpenMP's omp_pause_soft.
    pthread_atfork(
        [] {
          omp_pause_resource_all(kPauseSoft);
          granted_threads = 1;
        },
        nullptr, nullptr);
  });
}

int OpenMpThreads() {
  return omp_get_max_threads != nullptr ? omp_get_max_threads() : 1;
}

// Returns whether the system grants `count` more threads at once, by starting
// them. They are gone again when this returns.
bool CanStartThreads(int count) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  std::vector<pid_t> ids;
  ids.reserve(count);
  Mutex mutex;
  {
    // Keeps every thread alive until the last has started.
    const MutexLock hold(mutex);
    while (std::ssize(threads) < count) {
      auto thread = StartThread("tandem-probe", [&] {
        const MutexLock lock(mutex);
        ids.push_back(gettid());
      });
      if (!thread.ok()) break;
      threads.push_back(*std::move(thread));
    }
  }
  for (std::thread& thread : threads) thread.join();
  // A thread that has been joined counts towards the limit for a little longer,
  // or under a debugger until that has seen it end.
  const Deadline deadline = Deadline::After(absl::Milliseconds(100));
  for (const pid_t id : ids) {
    while (tgkill(getpid(), id, 0) == 0 && !deadline.Expired()) {
      std::this_thread::yield();
    }
  }
  return std::ssize(threads) == count;
}

// Returns how many threads a large product may use, of the `allowed` ones.
int ThreadsWithinLimits(int allowed) {
  // OpenMP's own default is every core of the host, whatever the quota.
  static const bool is_chosen = std::getenv("OMP_NUM_THREADS") != nullptr;
  const int wanted = is_chosen || TightestCpuQuota() >= allowed
                         ? allowed
                         : std::max(static_cast<int>(TightestCpuQuota()), 1);
  thread_local bool was_refused = false;
  if (wanted > granted_threads && !was_refused) {
    was_refused = !CanStartThreads(wanted - 1);
    if (!was_refused) granted_threads = wanted;
  }
  return was_refused ? 1 : wanted;
}

}  // namespace

GemmResources::GemmResources(double multiplications)
    : multiplications_(multiplications),
      outer_threads_(OpenMpThreads()),
      threads_(multiplications < kMinParallelMultiplications
                   ? 1
                   : ThreadsWithinLimits(outer_threads_)) {
  EndOpenMpThreadsAtFork();
  if (threads_ != outer_threads_) omp_set_num_threads(threads_);
}

GemmResources::~GemmResources() {
  if (threads_ != outer_threads_) omp_set_num_threads(outer_threads_);
}

absl::Status GemmResources::CheckMemory() const {
  // The check takes as long as a small product. So it is repeated only after a
  // millisecond, or for a larger product.
  thread_local Deadline checked_until = Deadline::After(absl::ZeroDuration());
  thread_local double largest_checked = 0;
  if (multiplications_ <= largest_checked && !checked_until.Expired()) {
    return absl::OkStatus();
  }
  TANDEM_RETURN_IF_ERROR(
      CheckMemoryAvailable(kCodeBytes + threads_ * kBufferBytes, "oneDNN"));
  checked_until = Deadline::After(absl::Milliseconds(1));
  largest_checked = std::max(largest_checked, multiplications_);
  return absl::OkStatus();
}

void LimitGemmThreads(int threads) {
  if (omp_set_num_threads != nullptr) {
    omp_set_num_threads(std::clamp(threads, 1, OpenMpThreads()));
  }
}

}  // namespace tandem::autograd
