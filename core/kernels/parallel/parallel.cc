// Implements core/kernels/parallel.h.

#include "tandem/core/kernels/parallel.h"

#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <utility>
#include <vector>

#include "tandem/core/fork/fork.h"
#include "tandem/core/futex.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"
#include "tandem/core/threading/thread.h"

// Weak, so that they are null in a program without OpenMP.
extern "C" [[gnu::weak]] int omp_get_num_places();
extern "C" [[gnu::weak]] int omp_get_place_num_procs(int place);
extern "C" [[gnu::weak]] void omp_get_place_proc_ids(int place, int* ids);

namespace tandem::kernels {
namespace {

constexpr int kMaxThreads = 1024;

// A loop has up to this many ranges for each thread, so that the others make up
// for a thread that starts late or runs slowly.
constexpr int kRangesPerThread = 4;

// How long a thread polls before it sleeps. The loops of a model follow each
// other closely, and waking a thread takes as long as a small loop.
constexpr absl::Duration kPollingTime = absl::Microseconds(300);

// The calling thread's ThreadCount(), or 0 until that is first asked for.
constinit thread_local int thread_count = 0;

// Returns the cores of OpenMP's places, which exist if OMP_PROC_BIND or
// OMP_PLACES is set. OpenMP, which oneDNN loads, has then bound the main thread
// to the first place alone, so the thread's own affinity no longer shows what
// the process may use.
cpu_set_t OpenMpCores() {
  cpu_set_t cores = {};
  const int places = omp_get_num_places != nullptr ? omp_get_num_places() : 0;
  for (int place = 0; place < places; ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  return cores;
}

// Returns the number of cores that the process can keep busy.
int DefaultThreadCount() {
  const cpu_set_t cores = OpenMpCores();
  return std::max<int>(UsableCoreCount(),
                       std::min<double>(CPU_COUNT(&cores), TightestCpuQuota()));
}

// One call of ParallelFor. Thread-safe.
class Loop {
 public:
  Loop(int64_t count, int64_t range_size,
       absl::FunctionRef<void(int64_t, int64_t)> body)
      : count_(count), range_size_(range_size), body_(body) {}

  // Runs ranges that no other thread has taken, until there are none.
  void RunRanges() {
    const int outer_count = std::exchange(thread_count, 1);
    try {
      for (int64_t begin = 0;
           (begin = next_.fetch_add(range_size_)) < count_;) {
        body_(begin, std::min(begin + range_size_, count_));
      }
    } catch (...) {
      next_ = count_;
      if (!has_thrown_.exchange(true)) exception_ = std::current_exception();
    }
    thread_count = outer_count;
  }

  // Rethrows the body's first exception, if any. Call it once every thread has
  // returned from RunRanges.
  void RethrowAnyException() const {
    if (exception_) std::rethrow_exception(exception_);
  }

 private:
  const int64_t count_;
  const int64_t range_size_;
  const absl::FunctionRef<void(int64_t, int64_t)> body_;
  std::atomic<int64_t> next_ = 0;  // The start of the first range not taken.
  std::atomic<bool> has_thrown_ = false;
  std::exception_ptr exception_;
};

// Returns once `word` no longer holds `value`. It polls first, and then sleeps.
void AwaitChange(const std::atomic<uint32_t>& word, uint32_t value,
                 BusyPoller& poller) {
  poller.StartPolling();
  while (word == value) {
    if (poller.YieldAndKeepPolling()) continue;
    tandem::internal::FutexWait(word, value, Deadline::Never());
  }
}

// The process's worker threads. They never end.
//
// The thread that runs a loop offers a number of slots, and a worker joins the
// loop by taking one. When the ranges have run out, that thread withdraws the
// slots that are left, and waits only for the workers that joined. A worker
// that wakes late therefore delays nothing.
class WorkerPool {
 public:
  // Runs `loop` on the calling thread and on up to `workers` workers.
  void Run(Loop& loop, uint32_t workers) {
    if (is_busy_.exchange(true)) return loop.RunRanges();
    const uint32_t offered = StartWorkers(workers);
    loop_ = &loop;
    finished_ = 0;
    open_slots_ = offered;
    tandem::internal::FutexWakeAll(open_slots_);
    loop.RunRanges();
    const uint32_t joined = offered - open_slots_.exchange(0);
    for (uint32_t seen = 0; (seen = finished_) < joined;) {
      AwaitChange(finished_, seen, caller_poller_);
    }
    is_busy_ = false;
  }

 private:
  // Starts workers until there are `wanted`, and returns how many of those
  // there are. After one refusal it never asks the system again.
  uint32_t StartWorkers(uint32_t wanted) {
    while (num_workers_ < wanted && !was_refused_) {
      auto thread = CatchExceptions([this] {
        return StartThread("tandem-kernels", [this] { Serve(); });
      });
      was_refused_ = !thread.ok();
      if (was_refused_) break;
      thread->detach();
      ++num_workers_;
    }
    return std::min(wanted, num_workers_);
  }

  // The body of a worker thread.
  [[noreturn]] void Serve() {
    if (CPU_COUNT(&openmp_cores_) > 0) {
      sched_setaffinity(0, sizeof(openmp_cores_), &openmp_cores_);
    }
    BusyPoller poller(kPollingTime);
    while (true) {
      AwaitChange(open_slots_, 0, poller);
      uint32_t open = open_slots_;
      if (open == 0 || !open_slots_.compare_exchange_weak(open, open - 1)) {
        continue;
      }
      loop_->RunRanges();
      ++finished_;
      tandem::internal::FutexWakeAll(finished_);
    }
  }

  const cpu_set_t openmp_cores_ = OpenMpCores();

  // Whether a thread is in Run. Only that thread writes the next four members,
  // and a worker reads `loop_` only while it holds a slot.
  std::atomic<bool> is_busy_ = false;
  Loop* loop_ = nullptr;
  uint32_t num_workers_ = 0;
  bool was_refused_ = false;
  BusyPoller caller_poller_{kPollingTime};

  std::atomic<uint32_t> open_slots_ = 0;
  std::atomic<uint32_t> finished_ = 0;  // The slots whose worker is done.
};

int64_t DivideRoundingUp(int64_t a, int64_t b) { return (a - 1) / b + 1; }

}  // namespace

int ThreadCount() {
  if (thread_count > 0) return thread_count;
  // The variable may be a list, of which the first number counts.
  const char* const chosen = std::getenv("OMP_NUM_THREADS");
  const int64_t count =
      chosen != nullptr ? std::strtol(chosen, nullptr, 10) : 0;
  thread_count =
      std::min<int64_t>(count > 0 ? count : DefaultThreadCount(), kMaxThreads);
  return thread_count;
}

void LimitThreads(int threads) {
  thread_count = std::clamp(threads, 1, ThreadCount());
}

void parallel_internal::DivideLoop(
    int64_t count, int64_t grain,
    absl::FunctionRef<void(int64_t, int64_t)> body) {
  const int64_t grains = DivideRoundingUp(count, grain);
  const int64_t threads = std::min<int64_t>(ThreadCount(), grains);
  if (threads == 1) return body(0, count);
  Loop loop(count, grain * DivideRoundingUp(grains, threads * kRangesPerThread),
            body);
  ProcessSingleton<WorkerPool>().Run(loop, threads - 1);
  loop.RethrowAnyException();
}

absl::Status TryParallelFor(
    int64_t count, int64_t grain,
    absl::FunctionRef<absl::Status(int64_t, int64_t)> body) {
  Mutex mutex;
  absl::Status first_error;
  ParallelFor(count, grain, [&](int64_t begin, int64_t end) {
    const absl::Status status =
        CatchExceptions([&] { return body(begin, end); });
    if (status.ok()) return;
    const MutexLock lock(mutex);
    first_error.Update(status);
  });
  return first_error;
}

}  // namespace tandem::kernels
