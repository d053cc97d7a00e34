#ifndef TANDEM_CORE_FORK_STAMP_H_
#define TANDEM_CORE_FORK_STAMP_H_

#include <atomic>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"

namespace tandem::internal {

// Remembers the process in which it was constructed, so that an object can tell
// when a child made by fork has inherited it. core/fork/fork.h explains what
// objects do then.
//
// Copyable. Constructing or checking a stamp costs one load.
class ForkStamp {
 public:
  ForkStamp() : generation_(current_.load(std::memory_order_acquire)) {
    if (generation_ == 0) generation_ = InstallForkHandlers();
  }

  // Returns whether this process is a descendant of the one that made the
  // stamp.
  bool inherited() const {
    return generation_ != current_.load(std::memory_order_relaxed);
  }

  // Returns Error(what) if the stamp is inherited.
  absl::Status Check(std::string_view what) const {
    return inherited() ? Error(what) : absl::OkStatus();
  }

  // Returns a FailedPrecondition error which says that `what`, such as "the
  // group", cannot be used in a child.
  [[gnu::cold]] static absl::Status Error(std::string_view what);

 private:
  // Calls pthread_atfork unless that has been done, and returns `current_`.
  static uint32_t InstallForkHandlers();

  // This process's generation: 0 until the first stamp is made, then 1, and in
  // each child one more than in its parent.
  static constinit std::atomic<uint32_t> current_;

  uint32_t generation_;
};

}  // namespace tandem::internal

#endif  // TANDEM_CORE_FORK_STAMP_H_
