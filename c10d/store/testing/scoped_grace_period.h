#ifndef TANDEM_C10D_STORE_TESTING_SCOPED_GRACE_PERIOD_H_
#define TANDEM_C10D_STORE_TESTING_SCOPED_GRACE_PERIOD_H_

#include <cstdint>

#include "absl/time/time.h"
#include "tandem/c10d/store/client/grace_period.h"

namespace tandem::test {

// Sets the grace period of all stores in this process, while it is in scope.
// With a long one, a call that has a short timeout gives the same result
// however long the machine stalls.
class ScopedGracePeriod {
 public:
  explicit ScopedGracePeriod(absl::Duration period)
      : outer_millis_(c10d::grace_period_millis.exchange(
            absl::ToInt64Milliseconds(period))) {}
  ScopedGracePeriod(const ScopedGracePeriod&) = delete;
  ScopedGracePeriod& operator=(const ScopedGracePeriod&) = delete;
  ~ScopedGracePeriod() { c10d::grace_period_millis.store(outer_millis_); }

 private:
  const int64_t outer_millis_;
};

}  // namespace tandem::test

#endif  // TANDEM_C10D_STORE_TESTING_SCOPED_GRACE_PERIOD_H_
