#ifndef TANDEM_C10D_STORE_CLIENT_NAME_LOOKUP_H_
#define TANDEM_C10D_STORE_CLIENT_NAME_LOOKUP_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// Blocks until `host` resolves, and returns its numeric addresses. A store's
// name may appear only after the job has started, as a Kubernetes pod's does.
//
// Returns DeadlineExceeded, with the resolver's reason, if `deadline` passes
// first, and InvalidArgument at once if NormalizeHost refuses `host`.
absl::StatusOr<std::vector<std::string>> ResolveWithRetries(
    std::string_view host, Deadline deadline);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_NAME_LOOKUP_H_
