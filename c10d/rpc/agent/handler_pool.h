#ifndef TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_
#define TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_

#include <deque>

#include "tandem/core/async/user_code.h"
#include "tandem/core/executor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::rpc::internal {

// Starts tasks in order, and runs a limited number at once. A task that waits
// for a Future makes room for another, since that may be the one that it waits
// for.
//
// Thread-safe. A task must keep the pool alive, or be the one that destroys it.
class HandlerPool final : public Executor,
                          private tandem::internal::WaitObserver {
 public:
  // With those that wait.
  static constexpr int kMaxThreads = 4096;

  explicit HandlerPool(int limit) : limit_(limit) {}

  void Execute(Task task) override;
  void Join() { threads_.Join(); }

 private:
  void OnWaitBegun() override { Count(-1); }
  void OnWaitEnded() override { Count(1); }

  // Changes the number of tasks that are running, and starts what then can.
  void Count(int change);

  const int limit_;
  Mutex mutex_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  ThreadPool threads_{kMaxThreads};
};

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_AGENT_HANDLER_POOL_H_
