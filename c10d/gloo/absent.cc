// Implements gloo.h in a build that has no Gloo.

#include "tandem/c10d/gloo/gloo.h"

namespace tandem::c10d {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the header fixes it.
BackendFactory GlooBackend(NetworkOptions /*options*/) {
  return [](BackendContext& /*context*/) {
    return absl::UnimplementedError(
        "this program was built without Gloo: use the tcp backend. The C++ API "
        "has Gloo if libgloo-dev is installed when it is built; the C ABI and "
        "the PyTorch package never do");
  };
}

}  // namespace tandem::c10d
