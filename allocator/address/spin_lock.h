#ifndef TANDEM_ALLOCATOR_ADDRESS_SPIN_LOCK_H_
#define TANDEM_ALLOCATOR_ADDRESS_SPIN_LOCK_H_

#include <atomic>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace tandem::allocator {

// A lock for sections of a few nanoseconds. Nobody is woken, so unlocking is a
// plain store: that halves the atomic updates, which are most of what a cached
// allocation costs. A waiter backs off into short sleeps.
class ABSL_LOCKABLE SpinLock {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (held_.exchange(true, std::memory_order_acquire)) LockSlowly();
  }
  void unlock() ABSL_UNLOCK_FUNCTION() {
    held_.store(false, std::memory_order_release);
  }

 private:
  [[gnu::noinline]] void LockSlowly() {
    constexpr int kYields = 64;
    for (int attempt = 0; held_.load(std::memory_order_relaxed) ||
                          held_.exchange(true, std::memory_order_acquire);) {
      if (attempt < kYields) {
        ++attempt;
        std::this_thread::yield();
      } else {
        absl::SleepFor(absl::Microseconds(50));
      }
    }
  }

  std::atomic<bool> held_ = false;
};

class ABSL_SCOPED_LOCKABLE SpinLockHolder {
 public:
  explicit SpinLockHolder(SpinLock& lock) ABSL_EXCLUSIVE_LOCK_FUNCTION(lock)
      : lock_(lock) {
    lock_.lock();
  }
  SpinLockHolder(const SpinLockHolder&) = delete;
  SpinLockHolder& operator=(const SpinLockHolder&) = delete;
  ~SpinLockHolder() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }

 private:
  SpinLock& lock_;
};

}  // namespace tandem::allocator

#endif  // TANDEM_ALLOCATOR_ADDRESS_SPIN_LOCK_H_
