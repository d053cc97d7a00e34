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
    mutex_.lock();
    stopping_ = true;
    wake_.SignalAll();
    if (threads_.empty()) {
      // No thread could be started, so this one stands in.
      ++running_;
      ++available_;
      Work();
    }
    // The remaining tasks may still recruit more.
    while (!threads_.empty()) {
      std::thread thread = std::move(threads_.back());
      threads_.pop_back();
      mutex_.unlock();
      JoinUnlessSelf(thread);
      mutex_.lock();
    }
    abandoned_ = true;
    mutex_.unlock();
  }

 private:
  // Sends one worker to the queue, which recruits the next if tasks remain. A
  // burst of short tasks thus starts few threads.
  void RecruitWorker() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (available_ > 0) {
      wake_.Signal();
    } else if (running_ < max_threads_) {
      auto thread = StartThread("tandem-pool", [self = shared_from_this()] {
        const MutexLock lock(self->mutex_);
        self->Work();
      });
      if (!thread.ok()) return;
      threads_.push_back(*std::move(thread));
      ++running_;
      ++available_;
    }
  }

  void Work() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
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
    --available_;
    --running_;
    // Threads recruited since Stop have no joiner.
    if (abandoned_) {
      for (std::thread& thread : std::exchange(threads_, {})) thread.detach();
    }
  }

  const int max_threads_;
  Mutex mutex_;
  CondVar wake_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  int available_ ABSL_GUARDED_BY(mutex_) = 0;  // Threads starting or idle.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;  // Stop has returned.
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
