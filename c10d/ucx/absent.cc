// Implements ucx.h in a build that has no UCX.

#include "tandem/c10d/ucx/ucx.h"

namespace tandem::c10d {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the header fixes it.
BackendFactory UcxBackend(NetworkOptions /*options*/) {
  return [](BackendContext& /*context*/) {
    return absl::UnimplementedError(
        "this program was built without UCX: install libucx-dev and build it "
        "again, "
        "or use the tcp backend");
  };
}

}  // namespace tandem::c10d
