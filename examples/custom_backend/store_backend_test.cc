// Runs Tandem's conformance suite on the example backend. The suite supplies
// the tests and main(); this file only describes the backend, and the
// operations that it lacks.

#include "tandem/examples/custom_backend/store_backend.h"

#include "tandem/tests/conformance/conformance.h"

namespace tandem::test {

std::vector<BackendUnderTest> BackendsUnderTest() {
  return {{.name = "Store",
           .factory = [](const Rank&) { return example::StoreBackend(); },
           .lacks =
               [](const Feature& feature) {
                 return feature.kind == c10d::OpKind::kBarrier ||
                        !IsCollective(feature.kind);
               },
           .needs_the_store = true}};
}

}  // namespace tandem::test
