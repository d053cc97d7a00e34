// Where the library runs its users' callbacks and deleters: never on an I/O
// thread, never under a library lock, and never by unbounded recursion.

#ifndef TANDEM_CORE_ASYNC_USER_CODE_H_
#define TANDEM_CORE_ASYNC_USER_CODE_H_

#include <utility>

#include "tandem/core/executor.h"

namespace tandem::internal {

// Runs `task` on this thread, unless a DeferUserCode is in scope. When called
// from another such task, it runs after that one returns, so that a chain of
// any length takes constant stack.
void RunUserCode(Task task);

// Runs the tasks that are queued behind this thread's current one. Call it
// before blocking, since the wait may be for one of them.
void RunQueuedUserCode();

// Runs `task` and then destroys it.
void RunIgnoringExceptions(Task task);

// While in scope, sends this thread's RunUserCode calls to `executor`. Code
// that finalises futures or drops Storage under a lock or on an I/O thread
// holds one.
class DeferUserCode {
 public:
  explicit DeferUserCode(Executor& executor)
      : outer_(std::exchange(current_, &executor)) {}
  DeferUserCode(const DeferUserCode&) = delete;
  DeferUserCode& operator=(const DeferUserCode&) = delete;
  ~DeferUserCode() { current_ = outer_; }

  static Executor* current() { return current_; }

 private:
  static inline thread_local Executor* current_ = nullptr;

  Executor* outer_;
};

// Is told when a thread that it has lent to the user's code waits for a Future.
class WaitObserver {
 public:
  // Makes it the calling thread's, while in scope.
  class Scope {
   public:
    explicit Scope(WaitObserver* observer)
        : outer_(std::exchange(current_, observer)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { current_ = outer_; }

   private:
    WaitObserver* const outer_;
  };

  // Tells that one, if there is one, of a wait that lasts while this is in
  // scope.
  class Waiting {
   public:
    Waiting() {
      if (observer_ != nullptr) observer_->OnWaitBegun();
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() {
      if (observer_ != nullptr) observer_->OnWaitEnded();
    }

   private:
    WaitObserver* const observer_ = current_;
  };

 protected:
  ~WaitObserver() = default;

 private:
  virtual void OnWaitBegun() = 0;
  virtual void OnWaitEnded() = 0;

  static inline thread_local WaitObserver* current_ = nullptr;
};

// Marks, while in scope, a thread that a GPU's driver has lent to a host
// function. It may not call the driver, nor wait for a thread that does, so
// RunUserCode hands such work to `executor`.
class HostFunctionScope {
 public:
  explicit HostFunctionScope(Executor& executor) : defer_(executor) {
    active_ = true;
  }
  ~HostFunctionScope() { active_ = false; }

  static bool active() { return active_; }

 private:
  static inline thread_local bool active_ = false;

  DeferUserCode defer_;
};

}  // namespace tandem::internal

#endif  // TANDEM_CORE_ASYNC_USER_CODE_H_
