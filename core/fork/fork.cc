// Implements core/fork/fork.h and core/fork_stamp.h: the handlers that run
// around fork, and the list of locks that they take.

#include "tandem/core/fork/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <thread>

#include "tandem/core/deadline.h"
#include "tandem/core/fork/shared_resources.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

// Guards `registered_locks`, which is made on first use and never destroyed.
constinit std::mutex registered_locks_mutex;
constinit std::list<const LockAcrossFork*>* registered_locks = nullptr;

// Whether this thread is inside ForkToExec.
thread_local bool forking_to_exec = false;

void BeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  if (forking_to_exec) return;
  LockAcrossFork::LockAll();
  // Take this lock last: threads open and close descriptors under the others.
  SharedResources::BeforeFork();
}

void AfterForkInParent() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  if (forking_to_exec) return;
  SharedResources::AfterForkInParent();
  LockAcrossFork::UnlockAll();
}

}  // namespace

constinit std::atomic<uint32_t> ForkStamp::current_ = 0;

uint32_t ForkStamp::InstallForkHandlers() {
  // Unlike a static's guard, pthread_once starts again in the child of a fork
  // that interrupted it.
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    // Such a child may already have the handlers, and then they have run.
    if (current_.load() != 0) return;
    pthread_atfork(BeforeFork, AfterForkInParent, [] {
      if (forking_to_exec) return;
      ++current_;
      SharedResources::AfterForkInChild();
      LockAcrossFork::UnlockAll();
    });
    current_.store(1);
  });
  return current_.load();
}

absl::Status ForkStamp::Error(std::string_view what) {
  return FailedPrecondition(
      "%s belongs to the parent of this process; a child made by fork cannot "
      "use it",
      what);
}

LockAcrossFork::List::iterator LockAcrossFork::Register() const {
  const ForkStamp installs_handlers;
  const std::lock_guard lock(registered_locks_mutex);
  if (registered_locks == nullptr) registered_locks = new List;
  return registered_locks->insert(registered_locks->end(), this);
}

LockAcrossFork::~LockAcrossFork() {
  const std::lock_guard lock(registered_locks_mutex);
  registered_locks->erase(position_);
}

bool LockAcrossFork::TryLockBriefly() const {
  const Deadline deadline = Deadline::After(absl::Milliseconds(1));
  while (!try_lock_(lock_)) {
    if (deadline.Expired()) return false;
    std::this_thread::yield();
  }
  return true;
}

void LockAcrossFork::LockAll() {
  while (true) {
    registered_locks_mutex.lock();
    if (registered_locks == nullptr) return;
    List& locks = *registered_locks;
    const auto busy = std::ranges::find_if_not(
        locks, [](const auto* each) { return each->TryLockBriefly(); });
    if (busy == locks.end()) return;
    // The holder of the busy lock may be waiting for one that this thread has
    // taken, or to register another. So release everything, and take the busy
    // lock first in the next attempt.
    std::for_each(locks.begin(), busy,
                  [](const auto* each) { each->unlock_(each->lock_); });
    locks.splice(locks.begin(), locks, busy);
    registered_locks_mutex.unlock();
    usleep(100);
  }
}

void LockAcrossFork::UnlockAll() {
  if (registered_locks != nullptr) {
    for (const auto* each : *registered_locks) each->unlock_(each->lock_);
  }
  registered_locks_mutex.unlock();
}

int ForkToExec() {
  forking_to_exec = true;
  const int pid = fork();
  forking_to_exec = false;
  return pid;
}

}  // namespace tandem
