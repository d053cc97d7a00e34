#ifndef TANDEM_ALLOCATOR_ADDRESS_SPIN_LOCK_H_
#define TANDEM_ALLOCATOR_ADDRESS_SPIN_LOCK_H_

#include <atomic>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace tandem::allocator {

// A lock for critical sections of a few nanoseconds.
//
// Unlike a mutex it never wakes a waiter, so unlocking is a plain store. That
// halves the atomic read-modify-write operations, which are most of the cost of
// a cached allocation. A waiter polls instead: it yields at first, and then
// sleeps briefly between polls.
class ABSL_LOCKABLE SpinLock {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (held_.exchange(true, std::memory_order_acquire)) LockSlowly();
  }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) {
    return !held_.exchange(true, std::memory_order_acquire);
  }
  void unlock() ABSL_UNLOCK_FUNCTION() {
    held_.store(false, std::memory_order_release);
  }

 private:
  // Polls until it has taken the lock.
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

// Holds a SpinLock while in scope.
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
