#include "tandem/autograd/engine/pass/caller_queue.h"

#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <thread>
#include <utility>

#include "tandem/core/async/user_code.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::autograd::engine {
namespace {

// The address range of a thread's stack, which grows down towards `lowest`.
struct Stack {
  uintptr_t lowest = 0;
  size_t bytes = 0;
};

// Returns the calling thread's stack, or an empty range if it is unknown.
Stack StackOfThisThread() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* lowest = nullptr;
  size_t bytes = 0;
  pthread_attr_getstack(&attributes, &lowest, &bytes);
  pthread_attr_destroy(&attributes);
  return {reinterpret_cast<uintptr_t>(lowest), bytes};
}

// Returns whether 1 MiB of this thread's stack is left, or half of a stack that
// is smaller than 2 MiB. Returns false on a fiber, whose stack lies outside the
// thread's and has an unknown size.
bool HasEnoughStack() {
  constexpr size_t kEnoughBytes = size_t{1} << 20;
  thread_local const Stack stack = StackOfThisThread();
  const size_t left =
      reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - stack.lowest;
  return left <= stack.bytes && left >= std::min(kEnoughBytes, stack.bytes / 2);
}

}  // namespace

void CallerQueue::Execute(Task task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  not_empty_.Signal();
}

void CallerQueue::RunNext() {
  // The task that this thread is about to wait for may come from a callback
  // that is queued on this same thread.
  tandem::internal::RunQueuedUserCode();
  Task task;
  {
    const tandem::internal::WaitObserver::Waiting waiting;
    const MutexLock lock(mutex_);
    while (tasks_.empty()) not_empty_.Wait(mutex_);
    task = std::move(tasks_.front());
    tasks_.pop_front();
  }
  task();
}

absl::Status CallWithEnoughStack(absl::FunctionRef<void()> function) {
  if (HasEnoughStack()) {
    function();
    return absl::OkStatus();
  }
  tandem::internal::RunQueuedUserCode();
  TANDEM_ASSIGN_OR_RETURN(std::thread thread,
                          StartThread("tandem-nested", function));
  thread.join();
  return absl::OkStatus();
}

}  // namespace tandem::autograd::engine
