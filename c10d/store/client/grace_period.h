// The least time that a store's server, a file's lock or the resolver gets to
// answer, whatever the caller's deadline. Without it, a wait with a very short
// timeout would fail even for a key that already exists.

#ifndef TANDEM_C10D_STORE_CLIENT_GRACE_PERIOD_H_
#define TANDEM_C10D_STORE_CLIENT_GRACE_PERIOD_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/time/time.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// Only tests change this: see c10d/store/testing/scoped_grace_period.h.
inline constinit std::atomic<int64_t> grace_period_millis = 500;

inline absl::Duration GracePeriod() {
  return absl::Milliseconds(
      grace_period_millis.load(std::memory_order_relaxed));
}

// Returns `deadline`, or GracePeriod() from now if that is later.
inline Deadline WithGracePeriod(Deadline deadline) {
  return std::max(deadline, Deadline::After(GracePeriod()));
}

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_GRACE_PERIOD_H_
