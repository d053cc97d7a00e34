#include "tandem/c10d/rpc/agent/handler_pool.h"

#include <utility>

namespace tandem::c10d::rpc::internal {

void HandlerPool::Execute(Task task) {
  {
    const MutexLock lock(mutex_);
    queue_.push_back(std::move(task));
  }
  AdjustRunning(0);
}

void HandlerPool::AdjustRunning(int change) {
  for (int pending = change; true; pending = 0) {
    Task task;
    {
      const MutexLock lock(mutex_);
      running_ += pending;
      if (running_ >= limit_ || queue_.empty()) return;
      ++running_;
      task = std::move(queue_.front());
      queue_.pop_front();
    }
    threads_.Execute([this, task = std::move(task)]() mutable {
      {
        // Has the task's waits for futures reported to this pool.
        const Scope observed(this);
        task();
      }
      AdjustRunning(-1);
    });
  }
}

}  // namespace tandem::c10d::rpc::internal
