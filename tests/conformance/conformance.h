// The conformance suite for backends. To run it on yours, make a cc_test that
// depends on //tests/conformance and defines BackendsUnderTest, as
// examples/custom_backend does. The suite supplies main().

#ifndef TANDEM_TESTS_CONFORMANCE_CONFORMANCE_H_
#define TANDEM_TESTS_CONFORMANCE_CONFORMANCE_H_

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tandem/c10d/backend.h"
#include "tandem/core/device.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {

// Something that a backend may be unable to do.
struct Feature {
  c10d::OpKind kind;
  DType dtype = DType::kInt32;
  ReduceOp op = ReduceOp::kSum;
  bool has_tag = false;
  bool from_any_rank = false;
};

struct BackendUnderTest {
  std::string name;  // Letters and digits.

  // It is called in each rank's process.
  std::function<c10d::BackendFactory(const Rank&)> factory;

  // Where the tensors are. It is called once in each process.
  std::function<Device()> device = Device::Cpu;

  // What it lacks must give Unimplemented, and all else must work.
  std::function<bool(const Feature&)> lacks = [](const Feature&) {
    return false;
  };

  // Whether operations run one after another, as on NCCL, so that sends and
  // receives that wait for each other need a batch, and groups one order.
  bool has_one_order = false;

  // Whether the minimum or maximum of a NaN and a number may be the number.
  bool may_drop_nan = false;

  std::map<std::string, std::string> environment;  // For its ranks.

  // Whether its operations go through the store, whose host then may not be
  // lost.
  bool needs_the_store = false;
};

std::vector<BackendUnderTest> BackendsUnderTest();

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_CONFORMANCE_H_
