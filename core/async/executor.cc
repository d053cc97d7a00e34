// Implements ThreadPool, from core/executor.h.

#include "tandem/core/executor.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "tandem/core/async/user_code.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/mutex.h"
#include "tandem/core/threading/thread.h"

namespace tandem {

// The queue and threads of a ThreadPool. The pool and each thread share
// ownership of this object, because a task may destroy the pool and its thread
// then outlives it.
//
// `mutex_` guards everything, and is released while a task runs. A thread that
// has started stays until Stop is called and the queue is empty.
class ThreadPool::Workers : public std::enable_shared_from_this<Workers> {
 public:
  explicit Workers(int max_threads) : max_threads_(std::max(max_threads, 1)) {}

  void Push(Task task) {
    const MutexLock lock(mutex_);
    ResetIfInherited();
    tasks_.push_back(std::move(task));
    WakeOrStartThread();
  }

  absl::Status TryPush(Task& task) {
    const MutexLock lock(mutex_);
    ResetIfInherited();
    // The tasks that are already queued have first claim on available threads.
    if (available_ <= std::ssize(tasks_) && running_ < max_threads_) {
      TANDEM_RETURN_IF_ERROR(AddThread());
    }
    tasks_.push_back(std::move(task));
    wake_.Signal();
    return absl::OkStatus();
  }

  absl::Status StartFirstThread() {
    const MutexLock lock(mutex_);
    ResetIfInherited();
    return running_ > 0 ? absl::OkStatus() : AddThread();
  }

  // Implements ThreadPool::Join: lets the queue drain and joins the threads.
  void Stop() {
    mutex_.lock();
    ResetIfInherited();
    stopping_ = true;
    wake_.SignalAll();
    if (threads_.empty()) {
      // There is no thread to drain the queue, so the caller does it.
      ++running_;
      ++available_;
      RunTasks();
    }
    // The remaining tasks may still start more threads while this loop joins.
    while (!threads_.empty()) {
      std::thread thread = std::move(threads_.back());
      threads_.pop_back();
      mutex_.unlock();
      JoinUnlessSelf(thread);
      mutex_.lock();
    }
    stopped_ = true;
    mutex_.unlock();
  }

 private:
  // In a child made by fork, forgets the parent's threads, which do not exist
  // here, and its tasks, which the parent will run. Neither is destroyed.
  void ResetIfInherited() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!stamp_.inherited()) return;
    stamp_ = {};
    std::construct_at(&wake_);
    std::construct_at(&tasks_);
    std::construct_at(&threads_);
    running_ = available_ = 0;
  }

  // Sends one thread to the queue: an available one, or else a new one if the
  // limit allows. That thread calls this again if it leaves tasks behind, so a
  // burst of short tasks starts few threads.
  void WakeOrStartThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (available_ > 0) {
      wake_.Signal();
    } else if (running_ < max_threads_) {
      AddThread().IgnoreError();  // The task stays queued.
    }
  }

  // Starts one more thread, which counts as available at once.
  absl::Status AddThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    absl::StatusOr<std::thread> thread =
        StartThread("tandem-pool", [self = shared_from_this()] {
          const MutexLock lock(self->mutex_);
          self->RunTasks();
        });
    TANDEM_RETURN_IF_ERROR(thread.status());
    threads_.push_back(*std::move(thread));
    ++running_;
    ++available_;
    return absl::OkStatus();
  }

  // Runs tasks until Stop has been called and none is left. The calling thread
  // must already be counted in `running_` and `available_`.
  void RunTasks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const ForkStamp this_process;
    while (true) {
      while (tasks_.empty() && !stopping_) wake_.Wait(mutex_);
      if (tasks_.empty()) break;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      --available_;
      if (!tasks_.empty()) WakeOrStartThread();
      mutex_.unlock();
      internal::RunIgnoringExceptions(std::move(task));
      mutex_.lock();
      // If the task forked and this is the child, the thread is not the pool's.
      if (this_process.inherited()) return;
      ++available_;
    }
    --available_;
    --running_;
    // Threads that were started after Stop returned have nobody to join them.
    if (stopped_) {
      for (std::thread& thread : std::exchange(threads_, {})) thread.detach();
    }
  }

  const int max_threads_;
  ForkSafeMutex mutex_;
  ForkStamp stamp_ ABSL_GUARDED_BY(mutex_);
  // Signalled when a task is queued or `stopping_` is set.
  CondVar wake_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
  // The threads that have been started and have not left RunTasks.
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  // Those of the running threads that are starting or idle.
  int available_ ABSL_GUARDED_BY(mutex_) = 0;
  // Whether Stop has been called.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // Whether Stop has returned.
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

ThreadPool::ThreadPool(int max_threads)
    : workers_(std::make_shared<Workers>(max_threads)) {}

ThreadPool::~ThreadPool() { Join(); }

void ThreadPool::Join() { workers_->Stop(); }

void ThreadPool::Execute(Task task) {
  // The task may destroy this pool before Push has released its lock.
  std::shared_ptr<Workers>(workers_)->Push(std::move(task));
}

absl::Status ThreadPool::TryExecute(Task& task) {
  return std::shared_ptr<Workers>(workers_)->TryPush(task);
}

absl::Status ThreadPool::StartFirstThread() {
  return workers_->StartFirstThread();
}

}  // namespace tandem
