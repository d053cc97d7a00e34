// Implements ThreadPool, from core/executor.h.

#include "tandem/core/executor.h"

#include <algorithm>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "tandem/core/async/user_code.h"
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
    tasks_.push_back(std::move(task));
    WakeOrStartThread();
  }

  // Implements ThreadPool::Join: lets the queue drain and joins the threads.
  void Stop() {
    mutex_.lock();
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
  // Sends one thread to the queue: an available one, or else a new one if the
  // limit allows. That thread calls this again if it leaves tasks behind, so a
  // burst of short tasks starts few threads.
  void WakeOrStartThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (available_ > 0) {
      wake_.Signal();
    } else if (running_ < max_threads_) {
      auto thread = StartThread("tandem-pool", [self = shared_from_this()] {
        const MutexLock lock(self->mutex_);
        self->RunTasks();
      });
      if (!thread.ok()) return;
      threads_.push_back(*std::move(thread));
      ++running_;
      ++available_;
    }
  }

  // Runs tasks until Stop has been called and none is left. The calling thread
  // must already be counted in `running_` and `available_`.
  void RunTasks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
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
  Mutex mutex_;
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

}  // namespace tandem
