#ifndef TANDEM_C10D_EVENT_COUNT_H_
#define TANDEM_C10D_EVENT_COUNT_H_

#include <atomic>
#include <cstdint>

#include "tandem/core/deadline.h"
#include "tandem/core/futex.h"

namespace tandem::c10d {

// An event count: a condition variable for conditions that no mutex guards.
// Notifying costs no system call unless a thread is waiting. It may live in
// memory that processes share, where all zeros is its initial state.
//
// The waiting thread:                      The notifying thread:
//
//   while (true) {                           is_ready = true;
//     const auto ticket = e.PrepareWait();   e.NotifyAll();
//     if (is_ready) break;
//     e.Wait(ticket, deadline);
//   }
//
// A notification that comes between PrepareWait and Wait is not lost: it makes
// Wait return at once. If the condition is held in atomics, both sides must use
// sequentially consistent operations on them.
//
// Thread-safe.
class EventCount {
 public:
  // Identifies the notifications that came before a call to PrepareWait.
  using Ticket = uint32_t;

  // Announces that the caller may be about to wait. Check the condition after
  // this call, and pass the result to Wait if it is still false.
  Ticket PrepareWait() { return word_.fetch_or(kHasWaiter) | kHasWaiter; }

  // Sleeps until NotifyAll is called or `deadline` passes. Returns at once if
  // NotifyAll was called since `ticket` was taken, and may return spuriously.
  void Wait(Ticket ticket, Deadline deadline) const {
    tandem::internal::FutexWait(word_, ticket, deadline);
  }

  // Returns whether any thread has called PrepareWait since the last NotifyAll.
  bool HasWaiter() const { return (word_.load() & kHasWaiter) != 0; }

  // Wakes every thread that has called PrepareWait.
  void NotifyAll() {
    // Adding one clears the flag and carries into the epoch. If the exchange
    // fails, another thread has just done the same and wakes the waiters.
    uint32_t word = word_.load();
    if ((word & kHasWaiter) != 0 &&
        word_.compare_exchange_strong(word, word + 1)) {
      tandem::internal::FutexWakeAll(word_);
    }
  }

  // The names that the three methods above have in release 0.1.0.
  Ticket Listen() { return PrepareWait(); }
  bool HasListener() const { return HasWaiter(); }
  void Ring() { NotifyAll(); }

 private:
  static constexpr uint32_t kHasWaiter = 1;

  // The lowest bit is kHasWaiter. The others are the epoch, which counts the
  // notifications that found a waiter.
  std::atomic<uint32_t> word_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_EVENT_COUNT_H_
