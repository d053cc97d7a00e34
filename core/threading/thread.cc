#include "tandem/core/threading/thread.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <numeric>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

thread_local bool on_library_thread = false;

}  // namespace

absl::StatusOr<std::thread> StartThread(const char* name,
                                        absl::AnyInvocable<void()> body) {
  // The new thread inherits this mask, so no signal can reach it first.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  // Signals that a thread raises itself, and the profiler's, stay unblocked.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGPROF}) {
    sigdelset(&blocked, fault);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  const absl::Cleanup restore = [&] {
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  };
  try {
    return std::thread([name, body = std::move(body)]() mutable {
      on_library_thread = true;
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    return ResourceExhausted("cannot start thread %s: %s", name, error.what());
  }
}

bool OnLibraryThread() { return on_library_thread; }

void JoinUnlessSelf(std::thread& thread) {
  if (thread.get_id() == std::this_thread::get_id()) {
    thread.detach();
  } else if (thread.joinable()) {
    thread.join();
  }
}

std::vector<int> UsableCores() {
  std::vector<int> cores;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
    // The machine has more cores than a cpu_set_t holds.
    cores.resize(std::max(std::thread::hardware_concurrency(), 1U));
    std::iota(cores.begin(), cores.end(), 0);
    return cores;
  }
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

}  // namespace tandem
