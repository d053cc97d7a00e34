// The fixture of a tandem_distributed_test:
//
//   TEST_P(DistributedTest, Sums) {
//     EXPECT_THAT(RunRanks(GetParam(), SumTheRanks), Each(IsOkAndHolds(...)));
//   }

#ifndef TANDEM_TESTS_HARNESS_DISTRIBUTED_H_
#define TANDEM_TESTS_HARNESS_DISTRIBUTED_H_

#include "gtest/gtest.h"
#include "tandem/tests/harness/matchers.h"  // IWYU pragma: export
#include "tandem/tests/harness/ranks.h"     // IWYU pragma: export

namespace tandem::test {

// Its parameter is one of the target's world sizes, with one of its backends as
// the default of Rank::Join. Outside Bazel it is two ranks on shm.
class DistributedTest : public ::testing::TestWithParam<RanksOptions> {};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_DISTRIBUTED_H_
