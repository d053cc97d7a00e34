#include "tandem/c10d/rpc/agent/handler_pool.h"

#include <utility>

#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::rpc::internal {

void HandlerPool::Execute(Job job) {
  {
    const MutexLock lock(mutex_);
    if (is_joining_) return;
    queue_.push_back(std::move(job));
  }
  AdjustRunning(0);
}

void HandlerPool::Join() {
  std::deque<Job> queue;
  std::deque<Job> overdue;
  std::vector<std::thread> threads;
  {
    const MutexLock lock(mutex_);
    is_joining_ = true;
    queue.swap(queue_);
    overdue.swap(overdue_);
    threads.swap(threads_);
    wake_.SignalAll();
  }
  for (std::thread& thread : threads) JoinUnlessSelf(thread);
}

void HandlerPool::AdjustRunning(int change) {
  // A child that a handler has forked must not start the parent's jobs.
  if (stamp_.inherited()) return;
  absl::Status status;
  std::vector<Job> refused;
  {
    const MutexLock lock(mutex_);
    running_ += change;
    status = WakeOrStartThread();
    if (status.ok() || running_ > 0) return;
    for (Job& job : queue_) {
      if (job.may_refuse || threads_.empty()) {
        refused.push_back(std::move(job));
      } else {
        overdue_.push_back(std::move(job));
      }
    }
    queue_.clear();
  }
  status = Annotate(status, "no thread is free for the handler");
  for (Job& job : refused) job.function(status);
}

bool HandlerPool::CanStartJob() const {
  return running_ < max_running_ && !(queue_.empty() && overdue_.empty());
}

absl::Status HandlerPool::WakeOrStartThread() {
  if (!CanStartJob()) return absl::OkStatus();
  // The polling thread takes one job. It may have lost its core, so no further
  // job waits for it if another thread is idle.
  if (is_polling_ && !poller_has_job_.exchange(true)) return absl::OkStatus();
  if (idle_ > 0) {
    wake_.Signal();
    return absl::OkStatus();
  }
  if (std::ssize(threads_) >= max_threads_) {
    return ResourceExhausted("all are waiting, and max_handler_threads is %d",
                             max_threads_);
  }
  TANDEM_ASSIGN_OR_RETURN(
      std::thread thread,
      StartThread(
          "tandem-handler", [self = shared_from_this()] { self->RunJobs(); }));
  threads_.push_back(std::move(thread));
  ++idle_;
  return absl::OkStatus();
}

void HandlerPool::PollForJob(int caller) {
  if (is_polling_ || is_joining_ || CanStartJob()) return;
  is_polling_ = true;
  poller_has_job_ = false;
  mutex_.unlock();
  poll_(caller, [this] { return poller_has_job_.load(); });
  mutex_.lock();
  is_polling_ = false;
}

void HandlerPool::RunJobs() {
  // Has the jobs' waits for futures reported to this pool.
  const Scope observed(this);
  int last_caller = -1;
  for (bool has_run_job = false; !stamp_.inherited(); has_run_job = true) {
    Job job;
    {
      const MutexLock lock(mutex_);
      if (has_run_job) {
        --running_;
        ++idle_;
        PollForJob(last_caller);
      }
      while (!CanStartJob() && !is_joining_) wake_.Wait(mutex_);
      if (is_joining_) return;
      std::deque<Job>& oldest = overdue_.empty() ? queue_ : overdue_;
      job = std::move(oldest.front());
      oldest.pop_front();
      last_caller = job.caller;
      --idle_;
      ++running_;
      // If this fails, it is tried again when this job waits or ends.
      WakeOrStartThread().IgnoreError();
    }
    tandem::internal::RunIgnoringExceptions(
        [&job] { job.function(absl::OkStatus()); });
  }
}

}  // namespace tandem::c10d::rpc::internal
