// What a pass needs in order to run its nodes on the thread that called
// Pass::Run: a queue for that thread, and a guard against overflowing its
// stack.

#ifndef TANDEM_AUTOGRAD_ENGINE_PASS_CALLER_QUEUE_H_
#define TANDEM_AUTOGRAD_ENGINE_PASS_CALLER_QUEUE_H_

#include <deque>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tandem/core/executor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::engine {

// An executor with no thread of its own. Any thread may queue tasks, and the
// one thread that calls RunNext runs them in order.
//
// Thread-safe.
class CallerQueue final : public Executor {
 public:
  void Execute(Task task) override;

  // Blocks until a task is queued, and then runs that task.
  void RunNext();

 private:
  Mutex mutex_;
  CondVar not_empty_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
};

// Calls `function` on this thread or, if this thread's stack is nearly used up,
// on a new thread while this one waits. Fails, without calling `function`, only
// if the new thread cannot be started.
absl::Status CallWithEnoughStack(absl::FunctionRef<void()> function);

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_PASS_CALLER_QUEUE_H_
