#ifndef TANDEM_C10D_DOORBELL_H_
#define TANDEM_C10D_DOORBELL_H_

#include <atomic>
#include <cstdint>

#include "tandem/core/deadline.h"
#include "tandem/core/futex.h"

namespace tandem::c10d {

// Wakes the threads that sleep on some condition, and costs no system call when
// there are none. It may live in memory shared between processes; all zeros is
// its initial state.
//
// A sleeper calls Listen, checks its condition, and then calls Wait. A waker
// makes the condition true, and then calls Ring. If the condition is in
// atomics, both sides use sequentially consistent operations on it.
//
// Thread-safe.
class Doorbell {
 public:
  using Ticket = uint32_t;

  Ticket Listen() { return word_.fetch_or(kHasListener) | kHasListener; }

  // Returns at once if the bell rang since `ticket` was taken.
  void Wait(Ticket ticket, Deadline deadline) const {
    FutexWait(word_, ticket, deadline);
  }

  bool HasListener() const { return (word_.load() & kHasListener) != 0; }

  void Ring() {
    // Adding one clears the flag and starts a new epoch. Losing the exchange
    // means that someone else has just done so.
    uint32_t word = word_.load();
    if ((word & kHasListener) != 0 &&
        word_.compare_exchange_strong(word, word + 1)) {
      FutexWakeAll(word_);
    }
  }

 private:
  static constexpr uint32_t kHasListener = 1;

  std::atomic<uint32_t> word_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_DOORBELL_H_
