#include "tandem/tools/simulate/job/virtual_time.h"

#include <cstdint>
#include <utility>

namespace tandem::simulate {

void VirtualTime::Spawn(absl::Duration delay, std::function<void()> body) {
  auto fiber = std::make_unique_for_overwrite<Fiber>();
  fiber->body = std::move(body);
  getcontext(&fiber->context);
  fiber->context.uc_stack = {.ss_sp = fiber->stack,
                             .ss_size = Fiber::kStackBytes};
  fiber->context.uc_link = &scheduler_;
  const auto address = reinterpret_cast<uint64_t>(fiber.get());
  makecontext(&fiber->context, reinterpret_cast<void (*)()>(Enter), 2,
              static_cast<unsigned>(address >> 32),
              static_cast<unsigned>(address));
  sleeping_.emplace(now_ + delay, std::move(fiber));
}

void VirtualTime::Enter(unsigned high, unsigned low) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): see the declaration.
  reinterpret_cast<Fiber*>(uint64_t{high} << 32 | low)->body();
}

void VirtualTime::Sleep(absl::Duration time) {
  ucontext_t* const context = &running_->context;
  sleeping_.emplace(now_ + time, std::move(running_));
  swapcontext(context, &scheduler_);
}

void VirtualTime::Run() {
  while (!sleeping_.empty()) {
    auto next = sleeping_.extract(sleeping_.begin());
    now_ = next.key();
    running_ = std::move(next.mapped());
    swapcontext(&scheduler_, &running_->context);
    running_.reset();  // It is still set only if the fiber has returned.
  }
}

}  // namespace tandem::simulate
