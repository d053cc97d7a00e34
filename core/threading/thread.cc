#include "tandem/core/threading/thread.h"

#include <pthread.h>

#include <csignal>
#include <exception>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

thread_local bool on_library_thread = false;

}  // namespace

absl::StatusOr<std::thread> StartThread(const char* name,
                                        absl::AnyInvocable<void()> body) {
  TANDEM_RETURN_IF_ERROR(
      CheckMemoryForThreads(1, absl::StrFormat("thread %s", name)));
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
  } catch (const std::exception& error) {
    return ResourceExhausted("cannot start thread %s: %s%s", name, error.what(),
                             DescribeThreadLimits());
  }
}

absl::Status CheckMemoryForThreads(int count, std::string_view purpose) {
  size_t stack_bytes = 0;
  if (pthread_attr_t defaults; pthread_attr_init(&defaults) == 0) {
    pthread_attr_getstacksize(&defaults, &stack_bytes);
    pthread_attr_destroy(&defaults);
  }
  return CheckMemoryAvailable(count * stack_bytes, purpose);
}

bool OnLibraryThread() { return on_library_thread; }

void JoinUnlessSelf(std::thread& thread) {
  if (thread.get_id() == std::this_thread::get_id()) {
    thread.detach();
  } else if (thread.joinable()) {
    thread.join();
  }
}

}  // namespace tandem
