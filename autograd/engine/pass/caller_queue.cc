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

struct Stack {
  uintptr_t lowest = 0;
  size_t bytes = 0;
};

Stack StackOfThisThread() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* lowest = nullptr;
  size_t bytes = 0;
  pthread_attr_getstack(&attributes, &lowest, &bytes);
  pthread_attr_destroy(&attributes);
  return {reinterpret_cast<uintptr_t>(lowest), bytes};
}

// On a fiber's stack, whose size is unknown, there is never enough.
bool HasEnoughStack() {
  constexpr size_t kEnough = size_t{1} << 20;
  thread_local const Stack stack = StackOfThisThread();
  const size_t left =
      reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - stack.lowest;
  return left <= stack.bytes && left >= std::min(kEnough, stack.bytes / 2);
}

}  // namespace

void CallerQueue::Execute(Task task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  filled_.Signal();
}

void CallerQueue::RunNext() {
  tandem::internal::RunQueuedUserCode();
  Task task;
  {
    const tandem::internal::WaitObserver::Waiting waiting;
    const MutexLock lock(mutex_);
    while (tasks_.empty()) filled_.Wait(mutex_);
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
