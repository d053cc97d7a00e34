#ifndef TANDEM_CORE_FUTURE_STATE_H_
#define TANDEM_CORE_FUTURE_STATE_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "tandem/core/deadline.h"
#include "tandem/core/executor.h"
#include "tandem/core/fork_stamp.h"
#include "tandem/core/ref.h"

namespace tandem {
class Stream;
}  // namespace tandem

namespace tandem::internal {

// The state that all handles of one Future share. It makes a single transition,
// from pending to final, and then wakes the threads and runs the callbacks that
// wait for it. No lock is taken: `flags_` orders Finalize against waiters and
// callbacks, and is also the futex on which waiters sleep.
//
// Work that a waiting thread can advance by itself, such as a collective or a
// CUDA event, derives from this class and overrides the virtual methods. That
// spares it the wake-up of another thread.
//
// In a child made by fork, the threads that would have finalised a pending
// state do not exist. So the first use of such a state there makes it fail.
//
// Thread-safe.
class FutureState : public RefCounted {
 public:
  bool IsFinal() const {
    return (flags_.load(std::memory_order_acquire) & kFinal) != 0;
  }

  // Requires IsFinal().
  const absl::Status& status() const { return status_; }

  // Blocks until the state is final or `deadline` passes, and returns whether
  // it is final.
  bool Await(Deadline deadline);

  // Hands `task` to RunUserCode (core/async/user_code.h) once the state is
  // final, or at once if it already is.
  void AddCallback(Task task);

  // Makes the state final with `status`, wakes the waiters and runs the
  // callbacks. Call it only once, and hold a reference during the call.
  void Finalize(absl::Status status);

  // Makes the state fail with InheritedError if it is pending and a child made
  // by fork has inherited it. Returns whether it is inherited, and so final.
  // The callbacks that the parent added never run. Await and AddCallback call
  // this themselves; call it before Poll or OrderOnDevice.
  bool FailIfInherited() {
    if (!stamp_.inherited()) return false;
    FailInChild();
    return true;
  }
  static absl::Status InheritedError();

  // Advances the work as far as it goes without waiting.
  virtual void Poll() {}

  // Makes `stream` wait for this work on the device, and returns whether that
  // was possible. It may block until the work has been queued there. Work that
  // ends on a device overrides this, since the device sees it end sooner than
  // the host.
  virtual bool OrderOnDevice(const Stream& /*stream*/) { return false; }

  // Returns whether the result depends on work that the library drives: GPU
  // work, a collective, a backward pass or a remote call. Such work may have to
  // call a GPU's driver before it can end, so a GPU's stream must not be left
  // waiting for the host to finalise this state. The driver does not see that
  // wait, and could block those calls until the stream moves.
  bool awaits_library() const {
    return awaits_library_.load(std::memory_order_relaxed);
  }
  void set_awaits_library(bool value) {
    awaits_library_.store(value, std::memory_order_relaxed);
  }

 protected:
  // Advances the work on the thread that called Await, until the state is final
  // or `deadline` passes. If this returns sooner, that thread sleeps until
  // another one calls Finalize.
  virtual void Drive(Deadline /*deadline*/) {}

  // Is called when a callback is added to a pending state. It may be that no
  // thread ever calls Await or Poll, so work that relies on those must arrange
  // to advance by other means.
  virtual void OnCallbackAdded() {}

  // Makes a final state pending again, so that the object can be reused.
  // Requires IsUnique().
  void Reset() { flags_.store(0, std::memory_order_relaxed); }

 private:
  // The bits of `flags_`. kHasSleeper and kHasCallback let Finalize skip the
  // system call and the callback list when nobody needs them. ClaimInChild sets
  // kClaimed.
  static constexpr uint32_t kFinal = 1;
  static constexpr uint32_t kHasSleeper = 2;
  static constexpr uint32_t kHasCallback = 4;
  static constexpr uint32_t kClaimed = 8;

  // A node in the list of callbacks.
  struct Callback {
    Task task;
    Callback* next;
  };

  // Empties the list of callbacks and hands them to RunUserCode, oldest first.
  void RunCallbacks();

  // Implements FailIfInherited for a state that is inherited.
  void FailInChild();

  // Sets the result, wakes the waiters and runs the callbacks.
  void Publish(absl::Status status);

  // Returns whether the caller is the first in this process to try to finalise
  // an inherited state, and if so drops the parent's callbacks. FailInChild may
  // race with the child's own promise.
  bool ClaimInChild();

  std::atomic<uint32_t> flags_ = 0;
  const ForkStamp stamp_;
  std::atomic<bool> awaits_library_ = false;
  std::atomic<Callback*> callbacks_ = nullptr;  // Newest first.
  absl::Status status_;
};

}  // namespace tandem::internal

#endif  // TANDEM_CORE_FUTURE_STATE_H_
