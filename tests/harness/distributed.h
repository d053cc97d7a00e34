// The fixture for tests that are declared with tandem_distributed_test (see
// defs.bzl), which runs each case at every world size and on every backend that
// the BUILD target lists. Pass GetParam() to RunRanks:
//
//   TEST_P(DistributedTest, Sums) {
//     EXPECT_THAT(RunRanks(GetParam(), SumTheRanks), Each(IsOkAndHolds(...)));
//   }
//
// ranks.h explains how to write the rank function, and
// examples/hello/sum_test.cc is a complete test.

#ifndef TANDEM_TESTS_HARNESS_DISTRIBUTED_H_
#define TANDEM_TESTS_HARNESS_DISTRIBUTED_H_

#include "gtest/gtest.h"
#include "tandem/tests/harness/matchers.h"  // IWYU pragma: export
#include "tandem/tests/harness/ranks.h"     // IWYU pragma: export

namespace tandem::test {

// The test's parameter holds one of the target's world sizes, and an
// environment that makes one of its backends the default of Rank::Join. Outside
// Bazel there is one parameter: two ranks on shm.
class DistributedTest : public ::testing::TestWithParam<RanksOptions> {};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_DISTRIBUTED_H_
