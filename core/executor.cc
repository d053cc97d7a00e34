#include "tandem/core/executor.h"

#include <algorithm>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "tandem/core/mutex.h"
#include "tandem/core/thread.h"
#include "tandem/core/user_code.h"

namespace tandem {

// Shared with the threads, one of which may outlive the pool.
class ThreadPool::Workers : public std::enable_shared_from_this<Workers> {
 public:
  explicit Workers(int max_threads) : max_threads_(std::max(max_threads, 1)) {}

  void Push(Task task) {
    const MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
    RecruitWorker();
  }

  void Stop() {
    std::vector<std::thread> threads;
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
      threads.swap(threads_);
      wake_.SignalAll();
    }
    if (threads.empty()) Work();
    for (std::thread& thread : threads) JoinUnlessSelf(thread);
  }

 private:
  // Sends one worker to the queue, which recruits the next if tasks remain. A
  // burst of short tasks thus starts few threads.
  void RecruitWorker() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (available_ > 0) {
      wake_.Signal();
    } else if (!stopping_ && threads_.size() < max_threads_) {
      auto thread = StartThread("tandem-pool",
                                [self = shared_from_this()] { self->Work(); });
      if (!thread.ok()) return;
      threads_.push_back(*std::move(thread));
      ++available_;
    }
  }

  void Work() {
    mutex_.lock();
    while (true) {
      while (tasks_.empty() && !stopping_) wake_.Wait(mutex_);
      if (tasks_.empty()) break;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      --available_;
      if (!tasks_.empty()) RecruitWorker();
      mutex_.unlock();
      internal::RunIgnoringExceptions(std::move(task));
      mutex_.lock();
      ++available_;
    }
    mutex_.unlock();
  }

  const size_t max_threads_;
  Mutex mutex_;
  CondVar wake_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
  int available_ ABSL_GUARDED_BY(mutex_) = 0;  // Threads starting or idle.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

ThreadPool::ThreadPool(int max_threads)
    : workers_(std::make_shared<Workers>(max_threads)) {}

ThreadPool::~ThreadPool() { workers_->Stop(); }

void ThreadPool::Execute(Task task) {
  // The task may destroy this pool before Push has released its lock.
  std::shared_ptr<Workers>(workers_)->Push(std::move(task));
}

}  // namespace tandem
