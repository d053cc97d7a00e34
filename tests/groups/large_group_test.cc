// Tests groups of 64 and 128 processes: they run every collective, and then one
// rank is killed.

#include <filesystem>
#include <string>
#include <vector>

#include "tandem/tests/conformance/reference.h"
#include "tandem/tests/harness/hosts/simulated_hosts.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using c10d::ProcessGroup;

constexpr int kVictim = 41;

// A number of int32 elements that takes the algorithms for large tensors, and
// yet leaves the last ranks with no share to reduce.
constexpr int kLargeCount = 2100;

// Returns a tensor of int32 that borrows `bytes`.
Tensor IntsOver(std::string& bytes) {
  return Tensor::Borrow(absl::MakeSpan(reinterpret_cast<int32_t*>(bytes.data()),
                                       bytes.size() / sizeof(int32_t)));
}

// Runs `scenario`, and returns an error if its result is wrong.
absl::Status RunScenario(const ProcessGroup& group, const Scenario& scenario) {
  std::string input = scenario.Input(group.rank());
  std::string output(scenario.Expected(group.rank()).size(), '\0');
  TANDEM_RETURN_IF_ERROR(
      scenario.Issue(group, IntsOver(input), IntsOver(output)).Wait());
  const std::string error =
      scenario.Judge(group.rank(), scenario.has_one_tensor() ? input : output);
  return error.empty()
             ? absl::OkStatus()
             : absl::DataLossError(scenario.Describe() + ": " + error);
}

int CountSockets() {
  int sockets = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;  // A descriptor may be closed meanwhile.
    sockets += entry.is_socket(ignored) ? 1 : 0;
  }
  return sockets;
}

// Runs every form of all-to-all, or of every other collective.
absl::Status RunCollectives(const ProcessGroup& group, bool all_to_all) {
  for (Scenario scenario : Scenario::AllForms(group.size())) {
    if ((scenario.kind == c10d::OpKind::kAllToAll) != all_to_all) continue;
    TANDEM_RETURN_IF_ERROR(RunScenario(group, scenario));
    if (scenario.has_one_tensor() ||
        (all_to_all && group.backend_name() == "shm")) {
      scenario.count = kLargeCount;
      TANDEM_RETURN_IF_ERROR(RunScenario(group, scenario));
    }
  }
  return group.Barrier().Wait();
}

// Runs every collective, and passes a message round the ring of ranks.
absl::Status RunEveryOperation(const Rank& rank, const ProcessGroup& group) {
  TANDEM_RETURN_IF_ERROR(RunCollectives(group, /*all_to_all=*/false));
  if (group.backend_name() != "shm") {
    EXPECT_LE(CountSockets(), 48);
  }
  TANDEM_RETURN_IF_ERROR(
      rank.store()->Barrier("counted", rank.size(), kPatience));
  TANDEM_RETURN_IF_ERROR(RunCollectives(group, /*all_to_all=*/true));
  int32_t token = group.rank();
  const Tensor tensor = Tensor::Borrow(absl::MakeSpan(&token, 1));
  const int previous = (group.rank() + group.size() - 1) % group.size();
  TANDEM_RETURN_IF_ERROR(
      group
          .Batch({c10d::PeerOp::Send(tensor, (group.rank() + 1) % group.size()),
                  c10d::PeerOp::Recv(tensor, previous)})
          .Wait());
  EXPECT_EQ(token, previous);
  return group.Barrier().Wait();
}

// Runs every operation, and then an allreduce that the victim never issues. On
// hybrid, there are six hosts of ten ranks and one of four.
absl::Status RunUntilTheVictimDies(const Rank& rank,
                                   const std::string& backend) {
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      rank.Join({.backend = backend == "hybrid"
                                ? HybridOnSimulatedHosts(
                                      [](int each) { return each / 10; })
                                : c10d::BackendByName(backend).value()}));
  const absl::Status status = RunEveryOperation(rank, group);
  rank.Open("finished " + std::to_string(rank.index()));
  TANDEM_RETURN_IF_ERROR(status);
  if (rank.index() == kVictim) return rank.Await("never");
  std::vector<int32_t> values(kLargeCount);
  return group.AllReduce(Tensor::Borrow(absl::MakeSpan(values))).Wait();
}

// The parameter is the backend's name.
class LargeGroupTest : public ::testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(, LargeGroupTest,
                         ::testing::Values("shm", "hybrid", "tcp"),
                         [](const auto& test) { return test.param; });

TEST_P(LargeGroupTest, RunsEveryCollectiveAndNamesAKilledRank) {
  const int size = GetParam() == "tcp" ? 128 : 64;
  Ranks ranks(size, RunUntilTheVictimDies, GetParam());
  for (int rank = 0; rank < size; ++rank) {
    ASSERT_OK(ranks.Await("finished " + std::to_string(rank)))
        << ranks.outcome(rank);
  }
  ranks.Kill(kVictim);
  for (int rank = 0; rank < size; ++rank) {
    if (rank == kVictim) continue;
    const absl::Status status = ranks.outcome(rank);
    EXPECT_THAT(status,
                FailsWith(absl::StatusCode::kUnavailable, "rank 41 .* died"));
    EXPECT_EQ(c10d::RanksAtFault(status), std::vector{kVictim});
  }
}

}  // namespace
}  // namespace tandem::test
