// Tests DataParallelOptimizer, mostly by comparing its sharded form with its
// replicated one.

#include "tandem/allocator/caching_allocator.h"
#include "tests/training/small_job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using ::testing::Each;

// Trains through every kind of step, and returns the weights and then a
// gradient norm.
absl::StatusOr<std::vector<double>> TrainEveryWay(
    const c10d::ProcessGroup& group, bool shard) {
  TANDEM_ASSIGN_OR_RETURN(const SmallJob job, SmallJob::Create(group, shard));
  const int rank = group.rank();
  // The ranks produce their gradients in different orders, and only one uses a
  // parameter.
  for (int step = 0; step < 2; ++step) {
    const Variable extra = Sum(job.p["table"] * job.p["gain"]) * 0.01;
    TANDEM_RETURN_IF_ERROR(Backward(rank == 1
                                        ? Sum(job.p["unused"]) + extra
                                        : extra + job.Loss(step + 3 * rank)));
    TANDEM_RETURN_IF_ERROR(job.Update());
  }
  TANDEM_RETURN_IF_ERROR(job.Step(rank));

  // Two passes add up, and the sum is clipped.
  TANDEM_RETURN_IF_ERROR(Backward(job.Loss(rank + 1)));
  TANDEM_RETURN_IF_ERROR(Backward(job.Loss(rank + 2)));
  TANDEM_ASSIGN_OR_RETURN(const double norm,
                          job.optimizer->ClipGradientNorm(0.1));
  TANDEM_RETURN_IF_ERROR(job.Update());

  // On one rank, a nested pass adds to every gradient before the outer one
  // does.
  const Variable loss = BackwardProbe::On(
      job.Loss(rank), [&](const auto&, const Variable& gradient) {
        const autograd::GradScope records;
        if (rank == 0) {
          EXPECT_OK(Backward(job.Loss(9) + Sum(job.p["unused"])));
        }
        return gradient;
      });
  TANDEM_RETURN_IF_ERROR(Backward(loss));
  TANDEM_RETURN_IF_ERROR(job.Update());
  std::vector<double> results = job.Weights();
  results.push_back(norm);
  return results;
}

absl::StatusOr<std::vector<std::vector<double>>> TrainBothWays(
    const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  std::vector<std::vector<double>> results(2);
  for (const bool shard : {false, true}) {
    TANDEM_ASSIGN_OR_RETURN(results[shard], TrainEveryWay(group, shard));
  }
  return results;
}

TEST(ShardingTest, GivesTheReplicatedResultsAndIdenticalReplicas) {
  for (const auto& [size, backend] :
       {std::pair{1, "shm"}, {2, "shm"}, {3, "shm"}, {3, "tcp"}}) {
    SCOPED_TRACE(absl::StrFormat("%d ranks on %s", size, backend));
    RanksOptions options(size);
    options.environment["TANDEM_BACKEND"] = backend;
    const auto outcomes = RunRanks(options, TrainBothWays);
    ASSERT_OK(outcomes[0]);
    EXPECT_THAT(outcomes, Each(IsOkAndHolds(*outcomes[0])));
    EXPECT_THAT((*outcomes[0])[1], testing::Pointwise(testing::DoubleNear(1e-6),
                                                      (*outcomes[0])[0]));
  }
}

// Returns the most memory that three steps need, as a multiple of the
// parameters', and the group's memory.
absl::StatusOr<std::vector<double>> MeasureMemory(const Rank& rank,
                                                  bool shard) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const auto memory,
                          allocator::CachingAllocator::Create(Device::Cpu()));
  Variables weights;
  for (int i = 0; i < 4; ++i) {
    weights.push_back(Variable::Parameter(
        *Tensor::Zeros({128, 128}, DType::kFloat32, memory)));
  }
  const double bytes = memory.stats().live_bytes;
  TANDEM_ASSIGN_OR_RETURN(
      const auto optimizer,
      DataParallelOptimizer::Create(
          group,
          std::make_unique<autograd::AdamW>(weights, autograd::AdamWOptions()),
          {.shard = shard, .piece_bytes = 4096}));
  for (int step = 0; step < 3; ++step) {
    Variable x = Embedding(weights[0], TensorOf<int64_t>({1}, {step}));
    for (size_t i = 1; i < weights.size(); ++i) {
      x = autograd::nn::Linear(x, weights[i]);
    }
    TANDEM_RETURN_IF_ERROR(Backward(Sum(x)));
    TANDEM_RETURN_IF_ERROR(optimizer->Step());
    optimizer->ClearGrads();
  }
  return std::vector{memory.stats().peak_live_bytes / bytes,
                     group.memory_stats().peak_live_bytes / bytes};
}

TEST(ShardingTest, NoRankHoldsAWholeGradientOutsideABucket) {
  for (const auto& [shard, own, in_group] :
       {std::tuple{false, 3.0, 1.0}, {true, 1 + 3.0 / 2, 1.0 / 16}}) {
    const auto outcomes = RunRanks(2, MeasureMemory, shard);
    ASSERT_OK_AND_ASSIGN(const std::vector<double> memory, outcomes[0]);
    EXPECT_NEAR(memory[0], own, 0.05) << shard;
    EXPECT_NEAR(memory[1], in_group, 0.05) << shard;
  }
}

absl::Status GoWrongOnRankOne(const Rank& rank, const std::string& how) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  const bool is_wrong = rank.index() == 1;
  if (how == "overlap") {
    const Tensor both = TensorOf({3}, {1, 2, 3});
    const Variables weights = {
        Variable::Parameter(*both.Slice(0, 0, 2), "a"),
        Variable::Parameter(*both.Slice(0, 2 - is_wrong, 3), "b")};
    return DataParallelOptimizer::Create(
               group,
               std::make_unique<autograd::Sgd>(weights, autograd::SgdOptions()),
               {.shard = true})
        .status();
  }
  TANDEM_ASSIGN_OR_RETURN(
      const SmallJob job,
      SmallJob::Create(group, !is_wrong || how != "option"));
  TANDEM_RETURN_IF_ERROR(job.Step(0));
  if (is_wrong && how == "death") std::_Exit(1);
  TANDEM_RETURN_IF_ERROR(
      Backward(is_wrong && how == "loss" ? job.Loss(1) + job.p["typo"]
               : is_wrong ? job.Loss(1) + Sum(job.p["unused"]) * NAN
                          : job.Loss(1)));
  return job.optimizer->ClipGradientNorm(1).status();
}

TEST(ShardingTest, AFaultOfOneRankIsNamedOnTheOther) {
  for (const auto& [how, code, pattern] :
       {std::tuple{"option", StatusCode::kFailedPrecondition,
                   "only 1 of the 2 ranks .* shard"},
        {"overlap", StatusCode::kCancelled,
         "Parameter a .* and Parameter b .* share memory"},
        {"loss", StatusCode::kCancelled, "rank 1.*no parameter called typo"},
        {"death", StatusCode::kUnavailable, "rank 1"},
        {"nan", StatusCode::kOutOfRange, "Parameter unused .* nan"}}) {
    EXPECT_THAT(RunRanks(2, GoWrongOnRankOne, how)[0], FailsWith(code, pattern))
        << how;
  }
}

}  // namespace
}  // namespace tandem::test
