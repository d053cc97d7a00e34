// Tests creation with more ranks than a listener's backlog holds, as on a host
// whose net.core.somaxconn is small.

#include "tandem/c10d/rpc/agent.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/groups/creation/system_calls.h"

namespace tandem::test {
namespace {

using ::testing::Each;

absl::Status JoinWithSmallBacklog(const Rank& rank) {
  LimitLocalBacklog(1);
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  EXPECT_EQ(group.backend_name(), "shm");
  return group.Barrier().Wait();
}

TEST(SmallBacklogTest, AShmGroupForms) {
  EXPECT_THAT(RunRanks(8, JoinWithSmallBacklog), Each(IsOk()));
}

// Has every worker call worker 0, to which some have no link yet.
absl::Status CallWithSmallBacklog(const Rank& /*rank*/) {
  LimitLocalBacklog(1);
  TANDEM_ASSIGN_OR_RETURN(const auto agent, c10d::rpc::Agent::Create());
  TANDEM_RETURN_IF_ERROR(agent->Register("nothing", [] {}));
  agent->Start();
  TANDEM_RETURN_IF_ERROR(agent->Call(0, "nothing").Wait());
  return agent->Shutdown(kPatience);
}

TEST(SmallBacklogTest, AnRpcJobForms) {
  EXPECT_THAT(RunRanks(12, CallWithSmallBacklog), Each(IsOk()));
}

}  // namespace
}  // namespace tandem::test
