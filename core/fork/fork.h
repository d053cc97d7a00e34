// How Tandem's objects survive fork. docs/guides/fork.md is the user's view.
//
// A child has a copy of its parent's memory, but only one of its threads, and
// it shares its sockets and shared mappings. So every object that has a thread,
// a socket, a lock or a shared mapping is of one of two kinds:
//
//   - It stays with the parent. It has a ForkStamp, and in a child each of its
//     methods returns before it touches anything, with an error if it can. Its
//     owner deletes it with DeleteUnlessInherited.
//   - It works in the child. Its locks are ForkSafeMutexes, so the child's copy
//     is consistent. If it had threads or connections, a ForkStamp tells it to
//     forget them, and it makes new ones.
//
// For both kinds, the child closes every Fd (core/os/fd.h) before fork returns,
// so that it does not hide its parent's death.

#ifndef TANDEM_CORE_FORK_FORK_H_
#define TANDEM_CORE_FORK_FORK_H_

#include <atomic>
#include <list>
#include <memory>

#include "tandem/core/fork_stamp.h"  // IWYU pragma: export
#include "tandem/core/threading/mutex.h"

namespace tandem {

using internal::ForkStamp;

// A deleter for smart pointers that does nothing in a child, where a destructor
// would wait for threads that do not exist.
struct DeleteUnlessInherited {
  template <typename T>
  void operator()(T* object) const {
    if (!stamp.inherited()) delete object;
  }

  ForkStamp stamp;
};

// While it exists, makes fork take a lock before it copies the process, and
// release it afterwards in both processes. The locks may nest in any order.
//
// fork waits for the lock, so it must be held only briefly, and never while
// user code runs.
class LockAcrossFork {
 public:
  // `lock` has try_lock and unlock methods, and must outlive this object.
  template <typename Lock>
  explicit LockAcrossFork(Lock& lock)
      : lock_(&lock),
        try_lock_([](void* erased) ABSL_NO_THREAD_SAFETY_ANALYSIS {
          return static_cast<Lock*>(erased)->try_lock();
        }),
        unlock_([](void* erased) ABSL_NO_THREAD_SAFETY_ANALYSIS {
          static_cast<Lock*>(erased)->unlock();
        }),
        position_(Register()) {}
  LockAcrossFork(const LockAcrossFork&) = delete;
  LockAcrossFork& operator=(const LockAcrossFork&) = delete;
  ~LockAcrossFork();

  // The fork handlers call these. LockAll blocks until it holds every
  // registered lock, and also stops registrations until UnlockAll.
  static void LockAll();
  static void UnlockAll();

 private:
  using List = std::list<const LockAcrossFork*>;

  // Adds this object to the list of all, and returns its position there.
  List::iterator Register() const;

  // Polls the lock for up to a millisecond, and returns whether it took it.
  bool TryLockBriefly() const;

  void* const lock_;
  bool (*const try_lock_)(void*);
  void (*const unlock_)(void*);
  const List::iterator position_;
};

// A Mutex that fork never copies while another thread holds it. Locking costs
// nothing extra; construction and destruction take a process-wide lock.
class ABSL_LOCKABLE ForkSafeMutex : public Mutex {
 private:
  const LockAcrossFork registration_{static_cast<Mutex&>(*this)};
};

// Returns this process's one T, which is never destroyed. A child gets a new
// one in place of its parent's. Thread-safe.
template <typename T>
T& ProcessSingleton() {
  struct Instance {
    ForkStamp stamp;
    T value;
  };
  static constinit std::atomic<Instance*> current = nullptr;
  Instance* seen = current.load();
  while (seen == nullptr || seen->stamp.inherited()) {
    auto fresh = std::make_unique<Instance>();
    if (current.compare_exchange_strong(seen, fresh.get())) {
      seen = fresh.release();
    }
  }
  return seen->value;
}

// Works like fork, but skips Tandem's fork handlers. The child keeps all the
// descriptors, and may make only async-signal-safe calls until it calls exec.
int ForkToExec();

}  // namespace tandem

#endif  // TANDEM_CORE_FORK_FORK_H_
