// Tests the hybrid backend on layouts of hosts that the
// conformance suite does not have. The ranks are threads of this process.

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tandem/c10d/process_group.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/tests/conformance/reference.h"
#include "tandem/tests/harness/hosts/simulated_hosts.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

using ::testing::Each;

// A number of four-byte elements that is too large to travel with a header.
constexpr int kLargeCount = 2500;

// Runs `body` on one rank for each letter of `layout`, which names its host.
void RunOnHosts(const std::string& layout,
                const std::function<void(const ProcessGroup&)>& body) {
  const std::shared_ptr<Store> store = std::make_shared<MemoryStore>();
  const BackendFactory backend =
      test::HybridOnSimulatedHosts([&](int rank) { return layout[rank]; });
  const auto size = static_cast<int>(layout.size());
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      SCOPED_TRACE(absl::StrFormat("rank %d of %s", rank, layout));
      ASSERT_OK_AND_ASSIGN(const ProcessGroup group,
                           ProcessGroup::Create({.timeout = absl::Minutes(1),
                                                 .rank = rank,
                                                 .size = size,
                                                 .store = store,
                                                 .backend = backend}));
      body(group);
    });
  }
}

// Runs `scenario`, which has one tensor, in the memory of `allocator`.
void CheckScenario(const ProcessGroup& group, const test::Scenario& scenario,
                   const Allocator& allocator) {
  ASSERT_OK_AND_ASSIGN(
      const Tensor tensor,
      Tensor::Empty({scenario.count}, scenario.dtype, allocator));
  scenario.Input(group.rank()).copy(tensor.data<char>(), tensor.nbytes());
  ASSERT_OK(scenario.Issue(group, tensor, tensor).Wait());
  EXPECT_EQ(
      scenario.Judge(group.rank(), {tensor.data<char>(), tensor.nbytes()}), "")
      << scenario.Describe();
}

TEST(HybridTest, EveryLayoutAndRootGivesTheRightResult) {
  for (const char* layout : {"a", "aaa", "abc", "abbb", "abacb"}) {
    RunOnHosts(layout, [](const ProcessGroup& group) {
      for (const Allocator& allocator : {Allocator(), group.allocator()}) {
        test::Scenario scenario = {.kind = OpKind::kAllReduce,
                                   .ranks = group.size(),
                                   .count = kLargeCount,
                                   .dtype = DType::kFloat32};
        for (const ReduceOp op :
             {ReduceOp::kAverage, ReduceOp::kMax, ReduceOp::kSum}) {
          scenario.op = op;
          CheckScenario(group, scenario, allocator);
        }
        scenario.kind = OpKind::kBroadcast;
        for (; scenario.root < group.size(); ++scenario.root) {
          CheckScenario(group, scenario, allocator);
        }
      }
    });
  }
}

// Allreduces `count` floats whose sum shows the order of the additions on hosts
// "aabb": it is 0 if each host sums first, and 4 in the order of the ranks. The
// last element is `last` instead. Returns the result.
std::vector<float> ReduceToShowTheOrder(const ProcessGroup& group, int count,
                                        ReduceOp op, float last = 0) {
  constexpr std::array kByRank = {1e9F, 4.0F, -1e9F, 4.0F};
  std::vector<float> values(count, kByRank[group.rank()]);
  values.back() = last;
  EXPECT_OK(group.AllReduce(Tensor::Borrow(absl::MakeSpan(values)), op).Wait());
  return values;
}

TEST(HybridTest, ATensorOfAnySizeIsReducedHostByHost) {
  RunOnHosts("aabb", [](const ProcessGroup& group) {
    EXPECT_THAT(ReduceToShowTheOrder(group, 2, ReduceOp::kSum), Each(0));
    EXPECT_THAT(ReduceToShowTheOrder(group, kLargeCount, ReduceOp::kSum),
                Each(0));
  });
}

TEST(HybridTest, LargeValuesDoNotChangeTheOtherElementsOfAnAverage) {
  RunOnHosts("aabb", [](const ProcessGroup& group) {
    const std::vector<float> average =
        ReduceToShowTheOrder(group, kLargeCount, ReduceOp::kAverage,
                             /*last=*/group.rank() >= 2 ? 2e38F : 0);
    EXPECT_EQ(average.front(), 0);
    EXPECT_EQ(average.back(), 1e38F);
  });
}

// Rank 3 is a spare, and it alone has a large value.
TEST(HybridTest, AnAverageOfIntegersDoesNotOverflow) {
  RunOnHosts("abbb", [](const ProcessGroup& group) {
    std::vector<int32_t> values(
        kLargeCount, group.rank() == 3 ? 2'000'000'000 : 400'000'000);
    EXPECT_OK(group
                  .AllReduce(Tensor::Borrow(absl::MakeSpan(values)),
                             ReduceOp::kAverage)
                  .Wait());
    EXPECT_THAT(values, Each(800'000'000));
  });
}

TEST(HybridTest, RanksThatWouldUseDifferentAlgorithmsDisagree) {
  RunOnHosts("aabb", [](const ProcessGroup& group) {
    std::vector<float> values(group.rank() == 3 ? 1 : kLargeCount);
    const absl::Status status =
        group.AllReduce(Tensor::Borrow(absl::MakeSpan(values))).Wait();
    EXPECT_THAT(status, test::FailsWith(absl::StatusCode::kFailedPrecondition,
                                        "disagree"));
    EXPECT_EQ(RanksAtFault(status), std::vector{3});
  });
}

}  // namespace
}  // namespace tandem::c10d
