// Runs what //tools/simulate --jobs runs, for a few hundred seeds.

#include "gtest/gtest.h"
#include "tandem/tools/simulate/job/simulated_job.h"

namespace tandem::test {
namespace {

TEST(JobSimulationTest, NoJobSplitsHangsOrLeavesKeys) {
  simulate::JobTotals totals;
  for (uint32_t seed = 0; seed < 500; ++seed) {
    EXPECT_EQ(simulate::RunJob(seed, totals), "") << "seed " << seed;
  }
  EXPECT_GT(totals.joins, 200);
  EXPECT_LT(totals.lost, 50);
}

}  // namespace
}  // namespace tandem::test
