// Names a backend for the conformance suite, as release 0.1.0 had its users do.
// It is only compiled: //tests/conformance runs the suite.

#include <vector>

#include "tandem/tests/conformance/conformance.h"

namespace tandem::test {

std::vector<BackendUnderTest> BackendsUnderTest() {
  static constexpr Feature kLacking = {.kind = c10d::OpKind::kRecv,
                                       .dtype = DType::kInt32,
                                       .op = ReduceOp::kSum,
                                       .has_tag = true,
                                       .from_any_rank = true};
  return {
      {.name = "Shm",
       .factory = [](const Rank&) { return c10d::ShmBackend(); },
       .device = Device::Cpu,
       .lacks =
           [](const Feature& feature) { return feature.kind == kLacking.kind; },
       .has_one_order = false,
       .may_drop_nan = false,
       .environment = {{"NAME", "value"}},
       .needs_the_store = false}};
}

}  // namespace tandem::test
