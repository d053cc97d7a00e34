// Tests fork in the ranks of a process group and the workers of an RPC job: the
// child neither harms its parent nor hides the parent's death.

#include "tandem/tests/harness/ranks.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "tandem/autograd/distributed/context.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/tests/fork/child.h"

namespace tandem::test {
namespace {

using c10d::ProcessGroup;
using ::testing::Each;

// A number of floats that spans many pages, and that RPC passes in shared
// memory.
constexpr int64_t kCount = 1 << 20;

Tensor Filled(float value, const Allocator& allocator = {}) {
  Tensor tensor = Tensor::Empty({kCount}, DType::kFloat32, allocator).value();
  std::fill_n(tensor.data<float>(), kCount, value);
  return tensor;
}

absl::Status RequireAll(const Tensor& tensor, float value) {
  const float* const data = tensor.data<float>();
  return Require(std::count(data, data + kCount, value) == kCount,
                 "the tensor has other values");
}

// Forks a child that outlives this process, until the latch "done" opens, and
// then idles until the test kills this process.
absl::Status ForkAndAwaitDeath(const Rank& rank) {
  const Child child([&](const Child&) {
    rank.Open("forked");
    return rank.Await("done");
  });
  return rank.Await("never");
}

// The parameter is the name of a backend. Rank 0 hosts the store.
class ForkInGroupTest : public ::testing::TestWithParam<const char*> {
 protected:
  static RanksOptions Job() {
    RanksOptions options(2);
    options.rank_zero_hosts = true;
    options.environment["TANDEM_BACKEND"] = GetParam();
    return options;
  }
};
INSTANTIATE_TEST_SUITE_P(, ForkInGroupTest,
                         ::testing::Values("shm", "tcp", "hybrid", "gloo"),
                         [](const auto& test) { return test.param; });

TEST_P(ForkInGroupTest, ChildDoesNotHideItsParentsDeath) {
  Ranks ranks(
      Job(), +[](const Rank& rank) -> absl::Status {
    TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group,
                            rank.Join({.timeout = absl::Seconds(5),
                                       .creation_timeout = kPatience}));
        if (rank.index() == 0) return ForkAndAwaitDeath(rank);
        TANDEM_RETURN_IF_ERROR(rank.Await("killed"));
        return group.Barrier().Wait();
      });
  ASSERT_OK(ranks.Await("forked"));
  // Ranks::Kill would kill the child too.
  kill(ranks.pid(0), SIGKILL);
  ranks.Open("killed");
  EXPECT_THAT(ranks.outcome(1),
              FailsWith(absl::StatusCode::kUnavailable, "rank 0"));
  ranks.Open("done");
}

// On rank 0, forks children that misuse the group while an allreduce is
// pending. On both ranks, then checks that the group and its memory are whole.
absl::Status MisuseGroupInChildren(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(std::optional<ProcessGroup> group, rank.Join());
  std::optional<Tensor> kept = Filled(5, group->allocator());
  const Tensor sum = Filled(1, group->allocator());
  if (rank.index() == 1) TANDEM_RETURN_IF_ERROR(rank.Await("misused"));
  const Future<> pending = group->AllReduce(sum);
  if (rank.index() == 0) {
    const std::vector<std::function<absl::Status()>> calls = {
        [&] { return pending.Wait(); },
        [&] { return group->Barrier().Wait(); },
        [&] { return group->Send(sum, 1).Wait(); },
        [&] { return group->Subgroup({0}).status(); },
        [&] { return group->Split(0).status(); },
        [&] { return group->Regroup().status(); },
        [&] { return group->members().status(); },
        [&] { return group->flight_record().failure; },
        [&] { return group->Close(); },
    };
    for (const auto& call : calls) {
      EXPECT_THAT(InChild(call), IsRefusedForFork());
    }
    EXPECT_OK(InChild([&] {
      TANDEM_RETURN_IF_ERROR(RequireAll(*kept, 5));
      std::fill_n(kept->data<float>(), kCount, 0);
      kept.reset();
      if (const auto reused = group->allocator().Allocate(4096); reused.ok()) {
        std::fill_n(static_cast<char*>(reused->data()), 4096, 0);
      }
      group->TrimMemory();
      group->Abort("the child aborts");
      group.reset();
      return absl::OkStatus();
    }));
    rank.Open("misused");
  }
  TANDEM_RETURN_IF_ERROR(pending.Wait());
  TANDEM_RETURN_IF_ERROR(RequireAll(sum, 2));
  TANDEM_RETURN_IF_ERROR(RequireAll(*kept, 5));
  // A subgroup needs the store.
  TANDEM_RETURN_IF_ERROR(group->Subgroup({1, 0}).status());
  return group->Close();
}

TEST_P(ForkInGroupTest, ChildCannotHarmTheGroupItsStoreOrItsMemory) {
  EXPECT_THAT(RunRanks(Job(), MisuseGroupInChildren), Each(absl::OkStatus()));
}

TEST_P(ForkInGroupTest, ChildrenFormAGroupOfTheirOwn) {
  const auto outcomes = RunRanks(
      Job(), +[](const Rank& rank) -> absl::Status {
    TANDEM_ASSIGN_OR_RETURN(const ProcessGroup parents, rank.Join());
        EXPECT_OK(InChild([&]() -> absl::Status {
      TANDEM_ASSIGN_OR_RETURN(const ProcessGroup children,
                              rank.Join({.store = rank.store()}));
          const Tensor sum = Filled(1, children.allocator());
          TANDEM_RETURN_IF_ERROR(children.AllReduce(sum).Wait());
          return RequireAll(sum, 2);
        }));
        return parents.Barrier().Wait();
      });
  EXPECT_THAT(outcomes, Each(absl::OkStatus()));
}

namespace rpc = c10d::rpc;
namespace distributed = autograd::distributed;

TEST(ForkInWorkerTest, ChildDoesNotHideItsParentsDeath) {
  Ranks ranks(
      2, +[](const Rank& rank) -> absl::Status {
    TANDEM_ASSIGN_OR_RETURN(const auto agent,
                            rpc::Agent::Create({.timeout = absl::Seconds(5)}));
        if (rank.index() == 0) return ForkAndAwaitDeath(rank);
        TANDEM_RETURN_IF_ERROR(rank.Await("killed"));
        return agent->Call(0, "nothing").Wait();
      });
  ASSERT_OK(ranks.Await("forked"));
  kill(ranks.pid(0), SIGKILL);
  ranks.Open("killed");
  EXPECT_THAT(ranks.outcome(1),
              FailsWith(absl::StatusCode::kUnavailable, "died"));
  ranks.Open("done");
}

// Worker 0 holds a tensor and a Remote from worker 1, and an autograd context.
// It forks children that misuse them and the agent, and then checks them all.
absl::Status MisuseAgentInChildren(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(auto agent, rpc::Agent::Create());
  TANDEM_ASSIGN_OR_RETURN(std::optional<distributed::Runtime> runtime,
                          distributed::Runtime::Create(*agent));
  TANDEM_RETURN_IF_ERROR(agent->Register("tensor", [] { return Filled(5); }));
  TANDEM_RETURN_IF_ERROR(agent->Register(
      "remote", [client = rpc::Client(*agent)] { return client.Keep(7); }));
  agent->Start();
  if (rank.index() == 1) return agent->Shutdown();

  TANDEM_ASSIGN_OR_RETURN(std::optional<Tensor> tensor,
                          agent->Call<Tensor>(1, "tensor").Wait());
  TANDEM_ASSIGN_OR_RETURN(std::optional<rpc::Remote<int>> remote,
                          agent->Call<rpc::Remote<int>>(1, "remote").Wait());
  std::optional<distributed::ScopedContext> context(std::in_place, *runtime);
  const std::vector<std::function<absl::Status()>> calls = {
      [&] { return agent->Call<Tensor>(1, "tensor").Wait().status(); },
      [&] { return agent->Call<Tensor>(0, "tensor").Wait().status(); },
      [&] { return remote->Fetch().Wait().status(); },
      [&] { return agent->Register("more", [] {}); },
      [&] { return distributed::ScopedContext(*runtime).status(); },
      [&] { return agent->Shutdown(); },
  };
  for (const auto& call : calls) EXPECT_THAT(InChild(call), IsRefusedForFork());
  EXPECT_OK(InChild([&] {
    TANDEM_RETURN_IF_ERROR(RequireAll(*tensor, 5));
    std::fill_n(tensor->data<float>(), kCount, 0);
    tensor.reset();
    remote.reset();
    context.reset();
    runtime.reset();
    agent.reset();
    return absl::OkStatus();
  }));
  EXPECT_THAT(remote->Fetch().Wait(), IsOkAndHolds(7));
  TANDEM_RETURN_IF_ERROR(RequireAll(*tensor, 5));
  TANDEM_RETURN_IF_ERROR(context->status());
  context.reset();
  return agent->Shutdown();
}

TEST(ForkInWorkerTest, ChildOfAHandlerRunsAnAgentOfItsOwn) {
  const auto outcomes = RunRanks(
      1, +[](const Rank&) -> absl::Status {
    TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
        const auto run_own_agent = []() -> absl::Status {
      TANDEM_ASSIGN_OR_RETURN(const auto own, rpc::Agent::Create({.job = "child"}));
          return own->Shutdown();
        };
        TANDEM_RETURN_IF_ERROR(
            agent->Register("fork", [&] { return InChild(run_own_agent); }));
        agent->Start();
        return agent->Call(0, "fork").Wait();
      });
  EXPECT_THAT(outcomes, Each(absl::OkStatus()));
}

TEST(ForkInWorkerTest, ChildCannotHarmTheAgentOrWhatItHolds) {
  EXPECT_THAT(RunRanks(2, MisuseAgentInChildren), Each(absl::OkStatus()));
}

}  // namespace
}  // namespace tandem::test
