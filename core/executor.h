// Executors, which run tasks, and a thread pool that is one.

#ifndef TANDEM_CORE_EXECUTOR_H_
#define TANDEM_CORE_EXECUTOR_H_

#include <memory>

#include "absl/functional/any_invocable.h"

namespace tandem {

// A function to be run once. It may be move-only.
using Task = absl::AnyInvocable<void()>;

// Decides on which thread, and when, tasks run. Implementations are
// thread-safe.
class Executor {
 public:
  virtual ~Executor() = default;

  // Runs `task` once, now or later. A task has no caller to report to, so an
  // exception that escapes it is dropped. To keep such errors, use Future::Then
  // with an executor.
  virtual void Execute(Task task) = 0;
};

// Starts tasks in the order given, on up to `max_threads` threads.
//
// Threads start on demand: until the limit is reached, a task that blocks never
// holds up the next one. If the system refuses even the first thread, tasks
// stay queued until a later Execute gets one or the pool is destroyed.
class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(int max_threads);

  // Waits for all tasks, as Join does. A task may destroy its own pool.
  ~ThreadPool() override;

  void Execute(Task task) override;

  // Waits for all tasks, except the one that is calling, and ends their
  // threads. Tasks given afterwards still run, but nothing waits for them.
  void Join();

 private:
  class Workers;

  std::shared_ptr<Workers> workers_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_EXECUTOR_H_
