// Implements core/future_state.h: waiting for a future, and finalising one.

#include "tandem/core/future_state.h"

#include <memory>
#include <thread>
#include <utility>

#include "tandem/core/async/user_code.h"
#include "tandem/core/futex.h"

namespace tandem::internal {

bool FutureState::Await(Deadline deadline) {
  if (IsFinal() || FailIfInherited()) return true;
  // If this thread is inside a callback, one that is queued behind it may be
  // what finalises this future.
  RunQueuedUserCode();
  const WaitObserver::Waiting waiting;
  Drive(deadline);
  while (!IsFinal()) {
    if (deadline.Expired()) return false;
    const uint32_t flags = flags_.fetch_or(kHasSleeper) | kHasSleeper;
    if ((flags & kFinal) == 0) FutexWait(flags_, flags, deadline);
  }
  return true;
}

void FutureState::AddCallback(Task task) {
  FailIfInherited();
  auto* callback = new Callback{std::move(task), callbacks_.load()};
  while (!callbacks_.compare_exchange_weak(callback->next, callback)) {
  }
  // Either Finalize sees kHasCallback or this thread sees kFinal, so one of the
  // two runs the callback.
  if ((flags_.fetch_or(kHasCallback) & kFinal) != 0) {
    RunCallbacks();
  } else {
    OnCallbackAdded();
  }
}

void FutureState::Finalize(absl::Status status) {
  if (!stamp_.inherited() || ClaimInChild()) Publish(std::move(status));
}

absl::Status FutureState::InheritedError() {
  return ForkStamp::Error("work that was pending at the fork");
}

void FutureState::FailInChild() {
  Finalize(InheritedError());
  // Another thread of the child may have the claim, and is about to publish.
  while (!IsFinal()) std::this_thread::yield();
}

bool FutureState::ClaimInChild() {
  if ((flags_.fetch_or(kClaimed) & (kClaimed | kFinal)) != 0) return false;
  // Leak the callbacks: even their destructors could act for the parent.
  callbacks_.store(nullptr);
  return true;
}

[[gnu::always_inline]] inline void FutureState::Publish(absl::Status status) {
  status_ = std::move(status);
  const uint32_t flags = flags_.exchange(kFinal);
  if ((flags & kHasSleeper) != 0) FutexWakeAll(flags_);
  if ((flags & kHasCallback) != 0) RunCallbacks();
}

void FutureState::RunCallbacks() {
  // The list is newest first, so reverse it.
  Callback* oldest = nullptr;
  for (Callback* newest = callbacks_.exchange(nullptr); newest != nullptr;) {
    Callback* next = std::exchange(newest->next, oldest);
    oldest = std::exchange(newest, next);
  }
  // If a callback forks, the child leaves the others to its parent.
  const ForkStamp this_process;
  while (oldest != nullptr && !this_process.inherited()) {
    const std::unique_ptr<Callback> callback(
        std::exchange(oldest, oldest->next));
    RunUserCode(std::move(callback->task));
  }
}

}  // namespace tandem::internal
