// Implements gloo.h in a build that has no Gloo.

#include "tandem/c10d/gloo/gloo.h"

namespace tandem::c10d {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the header fixes it.
BackendFactory GlooBackend(NetworkOptions /*options*/) {
  return [](BackendContext& /*context*/) {
    return absl::UnimplementedError(
        "this program was built without Gloo: use the tcp backend or, for the "
        "C++ API, install libgloo-dev and build again. The C ABI and the "
        "PyTorch package never have Gloo");
  };
}

}  // namespace tandem::c10d
