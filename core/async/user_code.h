// Controls where the library runs its users' callbacks and deleters: never on
// an I/O thread, never under a library lock, and never by unbounded recursion.

#ifndef TANDEM_CORE_ASYNC_USER_CODE_H_
#define TANDEM_CORE_ASYNC_USER_CODE_H_

#include <utility>

#include "tandem/core/executor.h"

namespace tandem::internal {

// Runs `task` on this thread, or hands it to the executor of a DeferUserCode
// that is in scope. If this thread is already running such a task, `task` is
// queued until that one returns, so that a chain of callbacks of any length
// takes constant stack.
void RunUserCode(Task task);

// Runs the tasks that RunUserCode has queued behind this thread's current one.
// Call it before blocking, since the wait may be for one of them.
void RunQueuedUserCode();

// Runs `task`, drops any exception that it throws, and then destroys it.
void RunIgnoringExceptions(Task task);

// While in scope, sends this thread's RunUserCode calls to `executor`. Code
// that finalises futures or drops Storage under a lock or on an I/O thread must
// have one in scope. Scopes may nest.
class DeferUserCode {
 public:
  explicit DeferUserCode(Executor& executor)
      : outer_(std::exchange(current_, &executor)) {}
  DeferUserCode(const DeferUserCode&) = delete;
  DeferUserCode& operator=(const DeferUserCode&) = delete;
  ~DeferUserCode() { current_ = outer_; }

  // Returns the executor of this thread's innermost scope, or null.
  static Executor* current() { return current_; }

 private:
  static inline thread_local Executor* current_ = nullptr;

  Executor* outer_;
};

// Lets a thread pool learn when user code on one of its threads blocks on a
// Future. The RPC handler pool uses this to start another handler meanwhile.
//
// The pool derives from this class and puts a Scope around each task. Code that
// blocks puts a Waiting around its wait.
class WaitObserver {
 public:
  // While in scope, makes `observer` the calling thread's observer.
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

  // Reports a wait that lasts while this object is in scope to the calling
  // thread's observer, if it has one.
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
  // Both methods are called on the thread that waits.
  virtual void OnWaitBegun() = 0;
  virtual void OnWaitEnded() = 0;

  static inline thread_local WaitObserver* current_ = nullptr;
};

// While in scope, marks the calling thread as a thread of the GPU driver that
// is running a host function. CUDA forbids such a thread to call the driver, or
// to wait for a thread that does. Callbacks and deleters might do either, so
// the scope also sends RunUserCode calls to `executor`.
class HostFunctionScope {
 public:
  explicit HostFunctionScope(Executor& executor) : defer_(executor) {
    active_ = true;
  }
  ~HostFunctionScope() { active_ = false; }

  // Returns whether the calling thread is inside a GPU's host function.
  static bool active() { return active_; }

 private:
  static inline thread_local bool active_ = false;

  DeferUserCode defer_;
};

}  // namespace tandem::internal

#endif  // TANDEM_CORE_ASYNC_USER_CODE_H_
