#ifndef TANDEM_CORE_EXECUTOR_H_
#define TANDEM_CORE_EXECUTOR_H_

#include <memory>

#include "absl/functional/any_invocable.h"

namespace tandem {

using Task = absl::AnyInvocable<void()>;

// Somewhere to run tasks. Implementations are thread-safe.
class Executor {
 public:
  virtual ~Executor() = default;

  // Runs `task` once, now or later. It has no caller to report to, so an
  // exception that escapes it is dropped; Future::Then keeps such errors.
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

  // Waits for all tasks. One of them may destroy the pool.
  ~ThreadPool() override;

  void Execute(Task task) override;

  // Waits for all tasks but the caller's own, and ends their threads. Later
  // tasks still run, but nothing waits for them.
  void Join();

 private:
  class Workers;

  std::shared_ptr<Workers> workers_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_EXECUTOR_H_
