// The conformance suite: the tests that every process-group backend must pass.
// They check the results of all collectives and transfers (sends and receives),
// their futures, and the errors that follow when ranks disagree, die, stop or
// abort. Each rank is a real process.
//
// To run the suite on your backend, make a cc_test that depends on
// //tests/conformance, which supplies main(), and define BackendsUnderTest:
//
//   namespace tandem::test {
//   std::vector<BackendUnderTest> BackendsUnderTest() {
//     return {{.name = "Mine",
//              .factory = [](const Rank&) { return MyBackend(); }}};
//   }
//   }  // namespace tandem::test
//
// examples/custom_backend does so, and docs/guides/writing-a-backend.md is the
// guide.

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

// A kind of operation, with the arguments that may decide whether a backend
// supports it. The suite passes one to BackendUnderTest::lacks.
struct Feature {
  c10d::OpKind kind;
  DType dtype = DType::kInt32;
  // Matters only if the kind reduces.
  ReduceOp op = ReduceOp::kSum;
  // Whether it is a send or receive with a tag other than 0.
  bool has_tag = false;
  // Whether it is a receive from whichever rank sends first (RecvFromAny).
  bool from_any_rank = false;
};

// Describes one backend to the suite: how to create it, and what it does not
// promise. Only `name` and `factory` are required.
struct BackendUnderTest {
  // The suffix of the tests' names, so letters and digits only.
  std::string name;

  // Returns the factory for the backend. It is called in each rank's process,
  // once for each group that a case creates from scratch.
  std::function<c10d::BackendFactory(const Rank&)> factory;

  // Returns the device on which the cases put their tensors. It is called once
  // in each rank's process, and by some cases in the parent too.
  std::function<Device()> device = Device::Cpu;

  // Returns whether the backend does not support a feature. Such an operation
  // must fail with Unimplemented, and every other one must work.
  std::function<bool(const Feature&)> lacks = [](const Feature&) {
    return false;
  };

  // Whether all of a rank's operations run one after another, as on NCCL. Sends
  // and receives that wait for each other then need a batch, and every rank
  // must use its groups in the same order. Cases that need more are skipped.
  bool has_one_order = false;

  // Whether the minimum or maximum of a NaN and a number may be the number. If
  // so, the case that checks the propagation of NaN is skipped.
  bool may_drop_nan = false;

  // Environment variables to set in each rank's process.
  std::map<std::string, std::string> environment;

  // Whether the backend's operations go through the store. If so, the cases
  // that kill or stop rank 0 do not let that rank host the store.
  bool needs_the_store = false;

  // Whether a floating-point average divides each input by the number of ranks
  // before it sums them, as NCCL's does. If so, the suite does not average
  // subnormal values or a type's largest value, which that rounding can lose.
  bool divides_before_summing = false;
};

// Returns the backends on which to run every case. Your test defines this
// function. It is called many times, in the parent and in each rank's process,
// and must return the same list each time.
std::vector<BackendUnderTest> BackendsUnderTest();

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_CONFORMANCE_H_
