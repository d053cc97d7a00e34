#ifndef TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_
#define TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tandem/core/async/user_code.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// The thread pool for handlers. It starts jobs in order, and runs at most
// `max_running` at once.
//
// A job that is waiting for a Future does not count as running, since it may be
// waiting for a queued job, as in a nested call back to this worker. It keeps
// its thread and resumes without queueing, so the limit can be exceeded for a
// while.
//
// The pool is exhausted when every thread is waiting and no other can be had,
// because of `max_threads` or of the system. It then refuses the queued jobs,
// which might otherwise never start. A job that is queued behind a running one
// is never refused. ThreadPool cannot tell the two cases apart, so this pool
// has threads of its own.
//
// A caller's next request often follows at once. So one thread that has just
// finished a job polls for it before it sleeps, and then needs no waking.
//
// Thread-safe. Its threads share ownership of it, so a job may destroy the
// pool's owner. Call Join before dropping it.
class HandlerPool final : public std::enable_shared_from_this<HandlerPool>,
                          private tandem::internal::WaitObserver {
 public:
  struct Job {
    // Is called with OK on one of the pool's threads, or on any thread with the
    // ResourceExhausted error that refuses the job.
    absl::AnyInvocable<void(const absl::Status&)> function;

    // False if nobody would hear of a refusal. Such a job waits for a thread,
    // unless the pool has none at all.
    bool may_refuse = true;

    int caller = -1;  // The rank that asked for the job.
  };

  // Looks for more requests from rank `caller`, and passes them to Execute,
  // until `is_over` returns true or 100 microseconds have passed. It is not
  // called once Join has returned.
  using Poll =
      std::function<void(int caller, absl::FunctionRef<bool()> is_over)>;

  HandlerPool(int max_running, int max_threads, Poll poll)
      : max_running_(max_running),
        max_threads_(max_threads),
        poll_(std::move(poll)) {}

  void Execute(Job job);

  // Waits for the jobs that have started, except the one that is calling, and
  // ends their threads. Drops the queued jobs and all later ones.
  void Join();

 private:
  void OnWaitBegun() override { AdjustRunning(-1); }
  void OnWaitEnded() override { AdjustRunning(1); }

  // Adds `change` to `running_`, and sends a thread to the next job. Refuses
  // the queued jobs if the pool is exhausted.
  void AdjustRunning(int change);

  // Returns whether a job is queued, and `max_running_` lets it start.
  bool CanStartJob() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // If a job can start, wakes an idle thread or else starts a new one. That
  // thread calls this again, so a burst of short jobs starts few threads.
  absl::Status WakeOrStartThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Calls `poll_` until a job can start, with the lock released, unless another
  // thread is doing that.
  void PollForJob(int caller) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Runs jobs on one of the pool's threads, until Join.
  void RunJobs();

  const ForkStamp stamp_;
  const int max_running_;
  const int max_threads_;
  const Poll poll_;
  Mutex mutex_;  // Is released while a job runs or is destroyed.
  CondVar wake_;
  std::deque<Job> queue_ ABSL_GUARDED_BY(mutex_);

  // The jobs that were queued while the pool was exhausted, and that it could
  // not refuse. They are older than those in `queue_`.
  std::deque<Job> overdue_ ABSL_GUARDED_BY(mutex_);

  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);

  // The number of threads that have no job.
  int idle_ ABSL_GUARDED_BY(mutex_) = 0;

  // The number of jobs that have started and are not waiting for a Future.
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_joining_ ABSL_GUARDED_BY(mutex_) = false;

  // Whether one of the idle threads is in PollForJob, and whether it has been
  // told to stop and take a job.
  bool is_polling_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> poller_has_job_ = false;
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_
