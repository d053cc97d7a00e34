// The thread that waits for a pass, as the place where that pass's work runs.

#ifndef TANDEM_AUTOGRAD_ENGINE_PASS_CALLER_QUEUE_H_
#define TANDEM_AUTOGRAD_ENGINE_PASS_CALLER_QUEUE_H_

#include <deque>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tandem/core/executor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::engine {

// Keeps tasks for the one thread that calls RunNext.
//
// Thread-safe.
class CallerQueue final : public Executor {
 public:
  void Execute(Task task) override;

  // Sleeps until there is a task, and runs it.
  void RunNext();

 private:
  Mutex mutex_;
  CondVar filled_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
};

// Calls `function` on this thread; or, if its stack is nearly used up, on a new
// one while this one waits. It fails only if that cannot be started.
absl::Status CallWithEnoughStack(absl::FunctionRef<void()> function);

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_PASS_CALLER_QUEUE_H_
