// Tests that the harness and the tcp backend work whether or not the build has
// Gloo and UCX. tests/standalone/run builds it without them, and then sets
// TANDEM_EXPECT_ABSENT.

#include <cstdlib>
#include <string>

#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using ::testing::Each;

absl::Status PassABarrier(const Rank& rank, const std::string& backend) {
  TANDEM_ASSIGN_OR_RETURN(
      const c10d::ProcessGroup group,
      rank.Join({.backend = c10d::BackendByName(backend).value()}));
  EXPECT_EQ(group.backend_name(), backend);
  return group.Barrier().Wait();
}

TEST(OptionalBackendsTest, OnlyABackendWhoseLibraryIsMissingFails) {
  EXPECT_THAT(RunRanks(2, PassABarrier, "tcp"), Each(IsOk()));
  EXPECT_THAT(RunRanks(2, PassABarrier, "hybrid"), Each(IsOk()));
  for (const std::string backend : {"gloo", "ucx"}) {
    const auto outcomes = RunRanks(2, PassABarrier, backend);
    if (std::getenv("TANDEM_EXPECT_ABSENT") == nullptr) {
      EXPECT_THAT(outcomes, Each(IsOk()));
    } else {
      EXPECT_THAT(outcomes, Each(FailsWith(absl::StatusCode::kUnimplemented,
                                           "install lib" + backend + "-dev")));
    }
  }
}

// Joins on tcp, in the environment that the test sets.
absl::Status JoinOnTcp(const Rank& rank) { return PassABarrier(rank, "tcp"); }

TEST(InterfaceTest, TandemsVariableComesBeforeGloos) {
  const auto fails_for = [](const std::string& variable) {
    return Each(FailsWith(absl::StatusCode::kInvalidArgument,
                          variable + ": no interface \"none0\""));
  };
  RanksOptions options(2);
  options.environment["GLOO_SOCKET_IFNAME"] = "none0";
  EXPECT_THAT(RunRanks(options, JoinOnTcp), fails_for("GLOO_SOCKET_IFNAME"));
  options.environment["TANDEM_SOCKET_IFNAME"] = " lo ,none0";
  EXPECT_THAT(RunRanks(options, JoinOnTcp), Each(IsOk()));
  options.environment = {{"TANDEM_SOCKET_IFNAME", "none0"},
                         {"GLOO_SOCKET_IFNAME", "lo"}};
  EXPECT_THAT(RunRanks(options, JoinOnTcp), fails_for("TANDEM_SOCKET_IFNAME"));
}

}  // namespace
}  // namespace tandem::test
