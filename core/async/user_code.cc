#include "tandem/core/async/user_code.h"

#include <list>
#include <memory>

#include "tandem/core/fork_stamp.h"

namespace tandem::internal {
namespace {

// The tasks that wait for a thread's current task to return.
class TaskQueue {
 public:
  // Returns the tasks. In a child that the current task has forked, it first
  // forgets those of the parent, without destroying them.
  std::list<Task>& tasks() {
    if (stamp_.inherited()) {
      stamp_ = {};
      std::construct_at(&tasks_);
    }
    return tasks_;
  }

 private:
  ForkStamp stamp_;
  std::list<Task> tasks_;
};

// This thread's queue, which lives on the stack of the outermost RunUserCode.
// It is null outside one.
thread_local TaskQueue* task_queue = nullptr;

}  // namespace

void RunUserCode(Task task) {
  if (Executor* executor = DeferUserCode::current()) {
    executor->Execute(std::move(task));
  } else if (task_queue != nullptr) {
    task_queue->tasks().push_back(std::move(task));
  } else {
    TaskQueue queue;
    task_queue = &queue;
    RunIgnoringExceptions(std::move(task));
    RunQueuedUserCode();
    task_queue = nullptr;
  }
}

void RunQueuedUserCode() {
  while (task_queue != nullptr && !task_queue->tasks().empty()) {
    Task task = std::move(task_queue->tasks().front());
    task_queue->tasks().pop_front();
    RunIgnoringExceptions(std::move(task));
  }
}

void RunIgnoringExceptions(Task task) {
  try {
    task();
  } catch (...) {  // NOLINT(bugprone-empty-catch): there is no one to tell.
  }
  task = nullptr;
}

}  // namespace tandem::internal
