// Tests that a rank which has finished its last operation may exit without
// closing the group, while slower peers are still at work on that operation.

#include <unistd.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/groups/creation/system_calls.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using c10d::ProcessGroup;

// A number of ints that takes far longer to move than a process takes to exit.
constexpr int64_t kSlowCount = 8 << 20;

// Has rank 0 exit as soon as its part of a collective is done. In an all-to-all
// it has no data to move; in a broadcast it is the root, and has a host to
// itself. The other ranks return the last element that they received.
absl::StatusOr<int> ExitBeforeThePeersFinish(const Rank& rank,
                                             bool broadcasts) {
  if (broadcasts) MoveToClonedMachine(rank.index() == 0 ? 0 : 1);
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  std::vector<int64_t> counts(3);
  if (rank.index() != 0) counts[3 - rank.index()] = kSlowCount;
  const int64_t count = broadcasts || rank.index() != 0 ? kSlowCount : 0;
  TANDEM_ASSIGN_OR_RETURN(const Tensor input,
                          Tensor::Zeros({count}, DType::kInt32));
  TANDEM_ASSIGN_OR_RETURN(const Tensor output,
                          Tensor::Zeros({count}, DType::kInt32));
  if (count > 0) input.data<int>()[count - 1] = 7 + rank.index();
  TANDEM_RETURN_IF_ERROR((broadcasts
                              ? group.Broadcast(input, 0)
                              : group.AllToAll(input, output, counts, counts))
                             .Wait());
  if (rank.index() == 0) _exit(0);
  return (broadcasts ? input : output).data<int>()[count - 1];
}

TEST(EndingTest, ARankThatIsDoneMayExitWithoutClosing) {
  for (const char* backend : {"shm", "tcp", "hybrid", "ucx", "gloo"}) {
    RanksOptions options(3);
    options.environment["TANDEM_BACKEND"] = backend;
    Ranks ranks(options, ExitBeforeThePeersFinish, false);
    EXPECT_THAT(ranks.outcome(1), IsOkAndHolds(9)) << backend;
    EXPECT_THAT(ranks.outcome(2), IsOkAndHolds(8)) << backend;
  }
}

TEST(EndingTest, AHostThatIsDoneMayExitWhileAnotherUsesSharedMemory) {
  RanksOptions options(3);
  options.environment["GLOO_SOCKET_IFNAME"] = "lo";
  Ranks ranks(options, ExitBeforeThePeersFinish, true);
  EXPECT_THAT(ranks.outcome(1), IsOkAndHolds(7));
  EXPECT_THAT(ranks.outcome(2), IsOkAndHolds(7));
}

// Has rank 2 exit instead of joining a barrier, while rank 0 idles. Rank 1,
// which waits for rank 0 first, returns the barrier's status.
absl::Status ExitWhileAnotherIsAwaited(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.backend = c10d::GlooBackend()}));
  if (rank.index() == 0) return rank.Await("never");
  if (rank.index() == 2 && rank.Await("issued").ok()) _exit(0);
  const Future<> barrier = group.Barrier();
  rank.Open("issued");
  return barrier.Wait();
}

TEST(EndingTest, ARankThatIsNotDoneIsNamedThoughAnotherIsAwaited) {
  EXPECT_THAT(Ranks(3, ExitWhileAnotherIsAwaited).outcome(1),
              FailsWith(StatusCode::kUnavailable, "rank 2 .* died"));
}

// Has rank 2 exit as soon as the group is created, and rank 0, which hosts the
// store, close it. Rank 1 is slow to read the result of the final barrier, and
// returns the status of its creation.
absl::Status ExitWhileAPeerIsStillCreating(const Rank& rank) {
  const auto is_at_final_barrier = std::make_shared<std::atomic<bool>>();
  SetStepHook([=](std::string_view sent) {
    if (rank.index() == 1 && sent.find("verdict") != std::string_view::npos &&
        is_at_final_barrier->exchange(false)) {
      rank.Open("reading");
      EXPECT_OK(rank.Await("closing"));
      absl::SleepFor(absl::Milliseconds(100));  // An injected delay.
    }
  });
  const auto publish = [&](const ProcessGroup& /*group*/) {
    is_at_final_barrier->store(true);
    if (rank.index() == 2) rank.Await("reading").IgnoreError();
  };
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                          rank.Join({.publish = publish}));
  if (rank.index() == 2) _exit(0);
  if (rank.index() == 0) rank.Open("closing");
  return absl::OkStatus();
}

TEST(EndingTest, AnExitDoesNotTakeTheStoreFromASlowerPeer) {
  RanksOptions options(3);
  options.rank_zero_hosts = true;
  EXPECT_OK(Ranks(options, ExitWhileAPeerIsStillCreating).outcome(1));
}

}  // namespace
}  // namespace tandem::test
