#include "tandem/c10d/store/client/name_lookup.h"

#include <algorithm>

#include "tandem/c10d/store/client/grace_period.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/os/host.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

absl::StatusOr<std::vector<std::string>> ResolveWithRetries(
    std::string_view host, Deadline deadline) {
  TANDEM_ASSIGN_OR_RETURN(const std::string name, NormalizeHost(host));
  // The pause grows, since all ranks of a job ask the same name server.
  const BackOff back_off(absl::Milliseconds(20), absl::Seconds(1));
  absl::Status reason;
  do {
    auto addresses = Resolve(name, WithGracePeriod(deadline));
    if (addresses.ok() || absl::IsResourceExhausted(addresses.status())) {
      return addresses;
    }
    // A lookup that the deadline cut short says less than an earlier answer.
    if (reason.ok() || !absl::IsDeadlineExceeded(addresses.status())) {
      reason = addresses.status();
    }
    back_off.Sleep(deadline);
  } while (!deadline.Expired());
  return absl::DeadlineExceededError(reason.message());
}

}  // namespace tandem::c10d
