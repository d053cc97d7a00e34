// Tests the front end (ProcessGroup) over a minimal user-written backend: what
// creating a group needs from a backend, how ranks share a host's cores, and
// which thread checks for lost peers.

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>
#include <tuple>

#include "tandem/core/os/limits.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::FieldsAre;

// A backend that lacks Barrier, and on which every other collective stalls
// forever. CheckPeers reports a lost peer only on the thread that created the
// backend, which lets a test tell which thread made the check.
class StuckBackend final : public c10d::Backend {
 public:
  static std::unique_ptr<StuckBackend> Create(c10d::BackendContext&) {
    return std::make_unique<StuckBackend>();
  }

  std::string_view name() const override { return "stuck"; }
  absl::Status Supports(const c10d::Operation& operation) const override {
    return operation.kind() == c10d::OpKind::kBarrier
               ? absl::UnimplementedError("not here")
               : absl::OkStatus();
  }
  c10d::EventCount& doorbell() override { return event_count_; }
  void Begin(c10d::Operation&) override {}
  absl::StatusOr<c10d::Progress> Advance(c10d::Operation& operation) override {
    return operation.kind() == c10d::OpKind::kRefused
               ? c10d::Progress::kDone
               : c10d::Progress::kStalled;
  }
  absl::Status CheckPeers() override {
    return std::this_thread::get_id() == creator_
               ? absl::UnavailableError("lost")
               : absl::OkStatus();
  }
  absl::Status BlameStragglers(const c10d::Operation&) override {
    return absl::DeadlineExceededError("");
  }
  void Fail(const absl::Status&) override {}
  void Close() override {}

 private:
  const std::thread::id creator_ = std::this_thread::get_id();
  c10d::EventCount event_count_;
};

// Clears the environment, and creates a group from explicit options alone.
// Returns the backend's name, and the status of a barrier.
absl::StatusOr<std::tuple<std::string, absl::Status>> JoinWithNoEnvironment(
    const Rank& rank) {
  clearenv();
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.rank = rank.index(),
                                     .size = rank.size(),
                                     .store = rank.store(),
                                     .backend = StuckBackend::Create}));
  return std::tuple(std::string(group.backend_name()), group.Barrier().Wait());
}

TEST(BackendTest, CreationNeedsNoEnvironmentAndNoBarrier) {
  EXPECT_THAT(
      RunRanks(2, JoinWithNoEnvironment),
      Each(IsOkAndHolds(FieldsAre(
          "stuck", FailsWith(StatusCode::kUnimplemented,
                             "Barrier on the stuck backend: not here")))));
}

// Returns the group's cores_per_rank().
absl::StatusOr<int> CountOwnCores(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = StuckBackend::Create}));
  return group.cores_per_rank();
}

TEST(BackendTest, RanksOnOneHostDivideItsCores) {
  const int cores = UsableCoreCount();
  for (const int ranks : {1, 3}) {
    EXPECT_THAT(RunRanks(ranks, CountOwnCores),
                Each(IsOkAndHolds(std::max(cores / ranks, 1))));
  }
}

// Waits for a stalled allreduce with a timeout of zero. Returns whether it
// ended, which it does only if that wait itself called CheckPeers.
absl::StatusOr<bool> WaitOnceAndBriefly(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = StuckBackend::Create}));
  const bool noticed = group.AllReduce(Tensor()).WaitFor(absl::ZeroDuration());
  group.Abort("done");
  return noticed;
}

// A loop of short waits keeps the group's helper thread from running the
// backend, so each wait must poll the peers itself.
TEST(BackendTest, EvenAShortWaitChecksThePeers) {
  EXPECT_THAT(RunRanks(1, WaitOnceAndBriefly), Each(IsOkAndHolds(true)));
}

}  // namespace
}  // namespace tandem::test
