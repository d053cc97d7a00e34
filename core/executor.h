// Executors, which run tasks, and a thread pool that is one.

#ifndef TANDEM_CORE_EXECUTOR_H_
#define TANDEM_CORE_EXECUTOR_H_

#include <memory>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"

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

  // Works like Execute, but may refuse the task for lack of a thread. It then
  // returns ResourceExhausted and leaves `task` untouched. The default never
  // refuses.
  virtual absl::Status TryExecute(Task& task) {
    Execute(std::move(task));
    return absl::OkStatus();
  }
};

// Starts tasks in the order given, on up to `max_threads` threads.
//
// Threads start on demand: until the limit is reached, a task that blocks never
// holds up the next one. The system may refuse a thread, though. TryExecute and
// StartFirstThread report that. Execute cannot, and leaves its task queued
// until a thread is free, a later call starts one, or the pool is destroyed.
//
// In a child made by fork the pool starts again with no threads and no tasks.
class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(int max_threads);

  // Waits for all tasks, as Join does. A task may destroy its own pool.
  ~ThreadPool() override;

  void Execute(Task task) override;

  // Refuses `task` if no thread is free for it and the system refuses a new
  // one. A pool that already has `max_threads` threads queues the task.
  absl::Status TryExecute(Task& task) override;

  // Starts a thread unless the pool has one. After it has succeeded, every task
  // given to Execute runs, at the latest when those before it have ended.
  absl::Status StartFirstThread();

  // Waits for all tasks, except the one that is calling, and ends their
  // threads. Tasks given afterwards still run, but nothing waits for them.
  void Join();

 private:
  class Workers;

  std::shared_ptr<Workers> workers_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_EXECUTOR_H_
