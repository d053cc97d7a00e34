// Uses what //autograd/ddp and //autograd/ddp:reducer declared in release
// 0.1.0, on two ranks that hold 1 and 2.

#include "tandem/autograd/ddp/data_parallel.h"

#include <memory>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/ddp/collectives.h"
#include "tandem/autograd/ddp/hooks.h"
#include "tandem/autograd/ddp/reducer.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

namespace ddp = autograd::ddp;

void UseCollectivesOnVariables(const c10d::ProcessGroup& group, float own) {
  const auto x = autograd::Variable::Parameter(Floats({own, own}));
  const autograd::Rows rows = {1, 1};
  constexpr ReduceOp kAverage = ReduceOp::kAverage;
  EXPECT_TRUE(Holds(autograd::AllReduce(group, x).value(), {3, 3}));
  EXPECT_TRUE(
      Holds(autograd::AllReduce(group, x, kAverage).value(), {1.5, 1.5}));
  EXPECT_TRUE(Holds(autograd::AllGather(group, x).value(), {1, 1, 2, 2}));
  EXPECT_TRUE(
      Holds(autograd::AllGather(group, x, {2, 2}).value(), {1, 1, 2, 2}));
  EXPECT_TRUE(Holds(autograd::ReduceScatter(group, x).value(), {3}));
  EXPECT_TRUE(
      Holds(autograd::ReduceScatter(group, x, kAverage).value(), {1.5}));
  EXPECT_TRUE(Holds(autograd::ReduceScatter(group, x, rows).value(), {3}));
  EXPECT_TRUE(
      Holds(autograd::ReduceScatter(group, x, rows, kAverage).value(), {1.5}));
  EXPECT_TRUE(Holds(autograd::AllToAll(group, x).value(), {1, 2}));
  EXPECT_TRUE(Holds(autograd::AllToAll(group, x, rows, rows).value(), {1, 2}));
}

void UseDataParallel(const c10d::ProcessGroup& group, float own) {
  const auto x = autograd::Variable::Parameter(Floats({own}));
  const auto other = autograd::Variable::Parameter(Floats({own}));
  const ddp::CommunicationHook hook = ddp::CompressToBFloat16;
  const ddp::ReducerOptions options = {
      .bucket_bytes = 1 << 10, .hook = hook, .names = {"x"}};
  ddp::DataParallel parallel =
      ddp::DataParallel::Create(group, {other}).value();
  parallel = ddp::DataParallel::Create(group, {x}, options).value();
  EXPECT_TRUE(Holds(x.value(), {1}));
  EXPECT_EQ(parallel.reducer().buckets().size(), 1);
  EXPECT_TRUE(Succeeds(autograd::Backward(own * x)));
  EXPECT_TRUE(Holds(x.grad().value(), {1.5}));
  {
    const auto outer = parallel.NoSync();
    const ddp::DataParallel::NoSyncScope inner(parallel);
    EXPECT_TRUE(Succeeds(autograd::Backward(own * x)));
    EXPECT_TRUE(Holds(x.grad().value(), {1.5F + own}));
  }
  EXPECT_TRUE(Succeeds(parallel.Synchronize()));
  EXPECT_TRUE(Holds(x.grad().value(), {3}));
  EXPECT_TRUE(Succeeds(parallel.Join()));
  EXPECT_TRUE(Succeeds(parallel.Join({Floats({own})})));
}

void UseReducer(const c10d::ProcessGroup& group, float own) {
  const ddp::Bucket bucket = {.index = 0, .values = Floats({own})};
  EXPECT_TRUE(
      Holds(ddp::CompressToFloat16(group, bucket).Wait().value(), {1.5}));

  const std::vector<Tensor> parameters = {Floats({0}), Floats({0})};
  EXPECT_TRUE(
      ddp::Reducer::Create(group, parameters, {.bucket_bytes = 4}).ok());
  const std::unique_ptr<ddp::Reducer> reducer =
      ddp::Reducer::Create(group, parameters).value();
  EXPECT_TRUE(Succeeds(reducer->Add(0, Floats({own}))));
  EXPECT_TRUE(Succeeds(reducer->MarkReady(0)));
  *reducer->view(1, Stream()).data<float>() = 2 * own;
  EXPECT_TRUE(Succeeds(reducer->MarkReady(1, Stream())));
  EXPECT_TRUE(Succeeds(reducer->Finish()));
  EXPECT_TRUE(Holds(reducer->view(0), {1.5}));
  EXPECT_TRUE(Holds(reducer->gradient(1).value(), {3}));
  reducer->Clear(1);
  EXPECT_FALSE(reducer->gradient(1).has_value());
  EXPECT_FALSE(reducer->Join().value().has_value());
}

absl::Status UseAllOfDdp(const test::Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  const float own = rank.index() == 0 ? 1 : 2;
  UseCollectivesOnVariables(group, own);
  UseDataParallel(group, own);
  UseReducer(group, own);
  return group.Close();
}

TEST(DataParallelTest, AveragesOverTwoRanks) {
  for (const absl::Status& outcome : test::RunRanks(2, UseAllOfDdp)) {
    EXPECT_TRUE(Succeeds(outcome));
  }
}

TEST(DataParallelTest, AbortingAReducerFailsTheGroup) {
  const c10d::ProcessGroup group = GroupOfOne(c10d::ShmBackend());
  ddp::Reducer::Create(group, {Floats({0})}).value()->Abort(DataLoss("a"));
  EXPECT_FALSE(group.Barrier().Wait().ok());
}

}  // namespace
}  // namespace tandem::compatibility
