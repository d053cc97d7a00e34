// Tests groups whose ranks choose different backends, as when TANDEM_BACKEND is
// set on only some hosts.

#include <string>
#include <utility>

#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

absl::Status JoinWithLastRankApart(const Rank& rank, const std::string& usual,
                                   const std::string& last) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::BackendFactory backend,
                          c10d::BackendByName(rank.index() < 2 ? usual : last));
  return rank.Join({.backend = backend}).status();
}

TEST(MixedBackendsTest, EveryRankNamesBothBackends) {
  using Pair = std::pair<std::string, std::string>;
  for (const auto& [usual, last] : {Pair("shm", "tcp"), Pair("hybrid", "shm"),
                                    Pair("tcp", "gloo"), Pair("ucx", "gloo")}) {
    EXPECT_THAT(RunRanks(3, JoinWithLastRankApart, usual, last),
                ::testing::Each(FailsWith(
                    absl::StatusCode::kFailedPrecondition,
                    absl::StrFormat("ranks disagree on the backend: rank 0 .* "
                                    "has %s, and rank 2 .* has %s",
                                    usual, last))));
  }
}

}  // namespace
}  // namespace tandem::test
