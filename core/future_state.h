#ifndef TANDEM_CORE_FUTURE_STATE_H_
#define TANDEM_CORE_FUTURE_STATE_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "tandem/core/deadline.h"
#include "tandem/core/executor.h"
#include "tandem/core/ref.h"

namespace tandem {
class Stream;
}  // namespace tandem

namespace tandem::internal {

// What the handles of one Future share: a single transition from pending to
// final, and whoever waits for it.
//
// Work that a waiter can advance itself derives from this class, which spares
// it the wake-up of another thread.
//
// Thread-safe.
class FutureState : public RefCounted {
 public:
  bool IsFinal() const {
    return (flags_.load(std::memory_order_acquire) & kFinal) != 0;
  }

  // Requires IsFinal().
  const absl::Status& status() const { return status_; }

  // Returns whether the state became final by `deadline`.
  bool Await(Deadline deadline);

  // Hands `task` to RunUserCode once the state is final.
  void AddCallback(Task task);

  // Called once, by a holder of a reference.
  void Finalize(absl::Status status);

  // Advances the work as far as it goes without waiting.
  virtual void Poll() {}

  // For work that is queued on a device: makes `stream` wait for its end there,
  // which comes sooner than the host can learn of it. Returns whether it could.
  virtual bool OrderOnDevice(const Stream& /*stream*/) { return false; }

 protected:
  // Advances the work until it is final or `deadline` passes. If it returns
  // sooner, the waiter sleeps until another thread calls Finalize.
  virtual void Drive(Deadline /*deadline*/) {}

  // Says that a callback awaits the result, so that no waiter may come.
  virtual void OnCallbackAdded() {}

  // Makes a final state pending again. Requires IsUnique().
  void Reset() { flags_.store(0, std::memory_order_relaxed); }

 private:
  static constexpr uint32_t kFinal = 1;
  static constexpr uint32_t kHasSleeper = 2;
  static constexpr uint32_t kHasCallback = 4;

  struct Callback {
    Task task;
    Callback* next;
  };

  void RunCallbacks();

  std::atomic<uint32_t> flags_ = 0;
  std::atomic<Callback*> callbacks_ = nullptr;  // Newest first.
  absl::Status status_;
};

}  // namespace tandem::internal

#endif  // TANDEM_CORE_FUTURE_STATE_H_
