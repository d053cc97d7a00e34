// Tests that threads and pools are sized by the container's limits, in
// processes that read their cgroup from fake files.

#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <latch>
#include <string>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/core/os/busy_poller.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/limits/fake_system.h"

namespace tandem::test {
namespace {

using ::absl::StatusCode;
using ::testing::Each;

// Starts ranks in one container, which has half a core and 64 MiB.
class ContainerTest : public ::testing::Test {
 protected:
  RanksOptions Inside(int ranks) const {
    RanksOptions options(ranks);
    options.environment["TANDEM_TEST_SYSTEM_ROOT"] = system_.root();
    return options;
  }

  const FakeSystem system_{{
      {"/proc/self/cgroup", "0::/"},
      {"/proc/self/mountinfo", "1 0 0:1 / /cgroup rw - cgroup2 cgroup2 rw"},
      {"/cgroup/cpu.max", "50000 100000"},
      {"/cgroup/memory.max", "67108864"},
  }};
};

absl::StatusOr<double> OwnCoreShare(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const auto members, group.members());
  return c10d::CoreShare(members, group.rank());
}

TEST_F(ContainerTest, RanksDivideTheQuota) {
  EXPECT_THAT(RunRanks(Inside(2), OwnCoreShare), Each(IsOkAndHolds(0.25)));
}

absl::Status LaunchAndExpectOneThread(const Rank& /*rank*/) {
  unsetenv("OMP_NUM_THREADS");
  return c10d::Launch(
      {.command = {"sh", "-c", "test $OMP_NUM_THREADS = 1"}, .ranks = 1});
}

TEST_F(ContainerTest, TheLauncherDividesTheQuota) {
  EXPECT_THAT(RunRanks(Inside(1), LaunchAndExpectOneThread), Each(IsOk()));
}

// Returns how many threads the process has after a large matrix product.
absl::StatusOr<int64_t> ThreadsAfterMatMul(const Rank& /*rank*/, bool unset) {
  // OpenMP has already read the variable, and so takes it for the host's cores.
  if (unset) unsetenv("OMP_NUM_THREADS");
  TANDEM_ASSIGN_OR_RETURN(const Tensor zeros,
                          Tensor::Zeros({256, 256}, DType::kFloat32));
  const auto matrix = autograd::Variable::Constant(zeros);
  TANDEM_RETURN_IF_ERROR(MatMul(matrix, matrix).status());
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"),
                       {});
}

TEST_F(ContainerTest, MatMulKeepsToTheQuotaUnlessToldOtherwise) {
  RanksOptions options = Inside(1);
  options.environment["OMP_NUM_THREADS"] = "2";
  EXPECT_THAT(RunRanks(options, ThreadsAfterMatMul, true),
              Each(IsOkAndHolds(1)));
  EXPECT_THAT(RunRanks(options, ThreadsAfterMatMul, false),
              Each(IsOkAndHolds(2)));
}

// Returns on how many cores each thread of a parallel loop may run.
absl::StatusOr<std::vector<int>> CoresOfLoopThreads(const Rank& /*rank*/) {
  unsetenv("OMP_NUM_THREADS");
  std::vector<int> cores(kernels::ThreadCount());
  std::latch all(std::ssize(cores));
  kernels::ParallelFor(std::ssize(cores), 1, [&](int64_t index, int64_t) {
    cores[index] = static_cast<int>(AllowedCores().size());
    all.arrive_and_wait();
  });
  std::ranges::sort(cores);
  return cores;
}

TEST(OpenMpTest, ItsBindingOfTheMainThreadDoesNotConfineTheKernels) {
  RanksOptions options(1);
  options.environment["OMP_PLACES"] = "threads";
  std::vector<int> expected(UsableCoreCount(),
                            static_cast<int>(AllowedCores().size()));
  expected[0] = 1;
  EXPECT_THAT(RunRanks(options, CoresOfLoopThreads),
              Each(IsOkAndHolds(expected)));
}

absl::StatusOr<bool> BusyPolls(const Rank& /*rank*/) {
  BusyPoller poller(absl::Hours(1));
  poller.StartPolling();
  return poller.YieldAndKeepPolling();
}

TEST_F(ContainerTest, ASmallQuotaIsNotSpentOnBusyPolling) {
  EXPECT_THAT(RunRanks(Inside(1), BusyPolls), Each(IsOkAndHolds(false)));
}

absl::Status ExceedTheMemory(const Rank& rank) {
  const auto refused = FailsWith(StatusCode::kResourceExhausted, "");
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const auto cache,
                          allocator::CachingAllocator::Create(Device::Cpu()));
  for (const Allocator& each : {Allocator(cache), group.allocator()}) {
    EXPECT_OK(each.Allocate(1 << 20).status());
    EXPECT_THAT(each.Allocate(65 << 20).status(), refused);
  }

  TANDEM_ASSIGN_OR_RETURN(const auto server, c10d::TcpStoreServer::Start());
  TANDEM_ASSIGN_OR_RETURN(const auto store,
                          c10d::TcpStore::Connect("127.0.0.1", server->port()));
  for (const char* key : {"a", "b", "c"}) {
    TANDEM_RETURN_IF_ERROR(store->Set(key, std::string(6 << 20, 'x')));
  }
  return absl::OkStatus();
}

TEST_F(ContainerTest, AllocatorsAndStoresKeepToTheMemory) {
  EXPECT_THAT(RunRanks(Inside(1), ExceedTheMemory),
              Each(FailsWith(StatusCode::kResourceExhausted, "16777216")));
}

}  // namespace
}  // namespace tandem::test
