#ifndef TANDEM_TOOLS_SIMULATE_JOB_VIRTUAL_TIME_H_
#define TANDEM_TOOLS_SIMULATE_JOB_VIRTUAL_TIME_H_

#include <ucontext.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>

#include "absl/time/time.h"

namespace tandem::simulate {

// Runs blocking functions as fibers on the calling thread, on a virtual clock.
// A fiber runs until it sleeps, and the clock then jumps to the earliest
// wake-up. A run is thus repeatable, and waiting takes no real time.
//
// Thread-compatible.
class VirtualTime {
 public:
  absl::Duration now() const { return now_; }

  // Starts `body` as a new fiber after `delay`. It must not throw.
  void Spawn(absl::Duration delay, std::function<void()> body);

  // Suspends the calling fiber.
  void Sleep(absl::Duration time);

  // Runs until every fiber has returned.
  void Run();

 private:
  struct Fiber {
    static constexpr size_t kStackBytes = size_t{96} << 10;

    std::function<void()> body;
    ucontext_t context;
    char stack[kStackBytes];
  };

  // The entry of every fiber. makecontext passes only ints, so the address of
  // the Fiber comes in two halves.
  static void Enter(unsigned high, unsigned low);

  absl::Duration now_;
  // By the time of their wake-up, and then in the order of their sleeping.
  std::multimap<absl::Duration, std::unique_ptr<Fiber>> sleeping_;
  std::unique_ptr<Fiber> running_;
  ucontext_t scheduler_ = {};
};

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_JOB_VIRTUAL_TIME_H_
