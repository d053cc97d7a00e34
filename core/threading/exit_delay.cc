#include "tandem/core/threading/exit_delay.h"

#include <cstdlib>
#include <utility>

#include "absl/time/clock.h"
#include "tandem/core/fork/fork.h"

namespace tandem {
namespace {

constexpr absl::Duration kMaxExitDelay = absl::Seconds(5);

// Each ExitDelay holds `lock` shared. The first exit handler takes it
// exclusively, and never releases it.
struct ExitLock {
  std::shared_timed_mutex lock;
  bool has_waited = false;
};

}  // namespace

void ExitDelay::RegisterHandler() {
  std::atexit([] {
    auto& state = ProcessSingleton<ExitLock>();
    if (std::exchange(state.has_waited, true)) return;
    (void)state.lock.try_lock_until(
        absl::ToChronoTime(absl::Now() + kMaxExitDelay));
  });
}

ExitDelay::ExitDelay() : lock_(ProcessSingleton<ExitLock>().lock) {}

}  // namespace tandem
