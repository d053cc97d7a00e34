#include "tandem/core/async/user_code.h"

#include <list>

namespace tandem::internal {
namespace {

// The tasks that wait for this thread's current task to return. The list lives
// on the stack of the outermost RunUserCode, and this is null outside one.
thread_local std::list<Task>* queued_tasks = nullptr;

}  // namespace

void RunUserCode(Task task) {
  if (Executor* executor = DeferUserCode::current()) {
    executor->Execute(std::move(task));
  } else if (queued_tasks != nullptr) {
    queued_tasks->push_back(std::move(task));
  } else {
    std::list<Task> queue;
    queued_tasks = &queue;
    RunIgnoringExceptions(std::move(task));
    RunQueuedUserCode();
    queued_tasks = nullptr;
  }
}

void RunQueuedUserCode() {
  while (queued_tasks != nullptr && !queued_tasks->empty()) {
    Task task = std::move(queued_tasks->front());
    queued_tasks->pop_front();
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
