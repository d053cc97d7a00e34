// Runs what //tools/simulate runs, on 1,024 ranks.

#include "gtest/gtest.h"
#include "tandem/tools/simulate/survey.h"

namespace tandem::test {
namespace {

TEST(SimulationTest, AThousandRanksAreRightAndEachHasFewPeers) {
  const simulate::Survey survey = simulate::RunSurvey(
      c10d::algorithms::Topology::Flat(1024), /*faults=*/3, /*seed=*/0);
  EXPECT_EQ(survey.trials.size(), 12 + 2 * 3);
  for (const simulate::Trial& trial : survey.trials) {
    EXPECT_EQ(trial.error, "") << trial.name;
  }
  // A block of 8 ranks, and 7 levels of pairs.
  EXPECT_EQ(survey.max_peers_per_rank, 7 + 7);
  EXPECT_EQ(survey.allreduce_rounds, 1 + 7);
}

}  // namespace
}  // namespace tandem::test
