#ifndef TANDEM_CORE_THREADING_EXIT_DELAY_H_
#define TANDEM_CORE_THREADING_EXIT_DELAY_H_

#include <shared_mutex>

namespace tandem {

// While one is in scope on any thread, the process's exit waits for it, for
// five seconds at most. It protects teardown on a thread that nobody joins.
// Once that wait is over, the constructor blocks for ever, so that no teardown
// starts among the destructors of other libraries.
class ExitDelay {
 public:
  // Registers an exit handler that does the waiting. Handlers run in the
  // reverse order of their registration, so call this after loading a library
  // that the teardown needs. Each call takes a little memory until exit.
  static void RegisterHandler();

  ExitDelay();

 private:
  const std::shared_lock<std::shared_timed_mutex> lock_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_THREADING_EXIT_DELAY_H_
