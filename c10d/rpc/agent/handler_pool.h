#ifndef TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_
#define TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_

#include <deque>

#include "tandem/core/async/user_code.h"
#include "tandem/core/executor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// The thread pool for handlers. It starts tasks in order, and runs at most
// `limit` at once.
//
// A task that is waiting for a Future does not count towards the limit, since
// it may be waiting for a queued task, as in a nested call back to this worker.
// It keeps its thread and resumes without queueing, so the limit can be
// exceeded for a while.
//
// Thread-safe. A task must keep the pool alive, or be the one that destroys it.
class HandlerPool final : public Executor,
                          private tandem::internal::WaitObserver {
 public:
  // The most threads, including those of waiting tasks.
  static constexpr int kMaxThreads = 4096;

  explicit HandlerPool(int limit) : limit_(limit) {}

  void Execute(Task task) override;

  // Waits for the tasks that have started, and ends their threads.
  void Join() { threads_.Join(); }

 private:
  void OnWaitBegun() override { AdjustRunning(-1); }
  void OnWaitEnded() override { AdjustRunning(1); }

  // Adds `change` to `running_`, and then starts queued tasks up to the limit.
  void AdjustRunning(int change);

  const int limit_;
  Mutex mutex_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mutex_);

  // The number of tasks that have started and are not waiting for a Future.
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  ThreadPool threads_{kMaxThreads};
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_
