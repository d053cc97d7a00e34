#include "tandem/autograd/ddp/data_parallel.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "tandem/autograd/autograd.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using autograd::Variable;
using autograd::ddp::DataParallel;
using autograd::ddp::Reducer;
using c10d::ProcessGroup;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

Tensor Random(absl::Span<const int64_t> shape, std::mt19937& random,
              const Allocator& allocator = {}) {
  Tensor tensor = Tensor::Empty(shape, DType::kFloat32, allocator).value();
  std::generate_n(tensor.data<float>(), tensor.numel(), [&] {
    return std::normal_distribution<float>(0, 0.2)(random);
  });
  return tensor;
}

Variable Scalar(float value) {
  return Variable::Parameter(
      Tensor::Borrow(absl::MakeSpan(&value, 1)).Clone().value());
}

// Trains on this rank's part of each batch of 12. Returns the parameters.
absl::StatusOr<std::vector<float>> Train(const Rank& rank,
                                         size_t bucket_bytes) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  std::mt19937 own(rank.index());  // Only rank 0's initial values may count.
  const std::vector<Variable> p = {Variable::Parameter(Random({60, 50}, own)),
                                   Variable::Parameter(Random({50}, own)),
                                   Variable::Parameter(Random({50, 3}, own))};
  TANDEM_ASSIGN_OR_RETURN(
      const DataParallel parallel,
      DataParallel::Create(group, p, {.bucket_bytes = bucket_bytes}));
  autograd::Sgd sgd(p, {.learning_rate = 0.5});
  std::mt19937 shared(99);
  const std::vector<int64_t> labels = {0, 1, 2, 2, 1, 0, 0, 0, 1, 1, 2, 2};
  const int64_t begin = 12 / group.size() * group.rank();
  const int64_t end = begin + 12 / group.size();
  for (int step = 0; step < 5; ++step) {
    const Variable x =
        Variable::Constant(*Random({12, 60}, shared).Slice(0, begin, end));
    const Variable logits = MatMul(Relu(MatMul(x, p[0]) + p[1]), p[2]);
    TANDEM_RETURN_IF_ERROR(Backward(CrossEntropy(
        logits, *Tensor::Borrow(absl::MakeSpan(labels)).Slice(0, begin, end))));
    TANDEM_RETURN_IF_ERROR(sgd.Step());
    sgd.ClearGrads();
  }
  std::vector<float> values;
  for (const Variable& parameter : p) {
    std::copy_n(parameter.value().data<float>(), parameter.value().numel(),
                std::back_inserter(values));
  }
  return values;
}

TEST(DataParallelTest, ReplicasAreIdenticalAndMatchOneProcess) {
  ASSERT_OK_AND_ASSIGN(const std::vector<float> alone,
                       RunRanks(1, Train, 1)[0]);
  for (const auto& [ranks, bucket_bytes] :
       {std::pair<int, size_t>{2, 1 << 20}, {3, 1}}) {
    const auto outcomes = RunRanks(ranks, Train, bucket_bytes);
    ASSERT_THAT(outcomes[0], IsOkAndHolds(Pointwise(FloatNear(1e-5), alone)));
    EXPECT_THAT(outcomes, Each(IsOkAndHolds(*outcomes[0])));
  }
}

absl::StatusOr<std::vector<float>> UseAnotherParameterOnEachRank(
    const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const std::vector<Variable> p = {Scalar(3), Scalar(5)};
  std::vector<float> gradients;
  const auto pass = [&] {
    const absl::Status status = Backward(p[rank.index()] * p[rank.index()]);
    for (const Variable& parameter : p) {
      gradients.push_back(*parameter.grad().value().data<float>());
    }
    return status;
  };
  {
    TANDEM_ASSIGN_OR_RETURN(
        const DataParallel parallel,
        DataParallel::Create(group, p, {.bucket_bytes = 1}));
    TANDEM_RETURN_IF_ERROR(pass());
    TANDEM_RETURN_IF_ERROR(pass());
    for (const Variable& parameter : p) parameter.ClearGrad();
    TANDEM_RETURN_IF_ERROR(pass());
  }
  TANDEM_RETURN_IF_ERROR(pass());
  return gradients;
}

TEST(DataParallelTest,
     UnusedParametersAccumulateAndAveragingEndsWithTheWrapper) {
  EXPECT_THAT(RunRanks(2, UseAnotherParameterOnEachRank),
              ElementsAre(IsOkAndHolds(ElementsAre(3, 5, 6, 10, 3, 5, 9, 5)),
                          IsOkAndHolds(ElementsAre(3, 5, 6, 10, 3, 5, 3, 15))));
}

absl::Status BuildDifferentModels(const Rank& rank, bool in_count) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  std::mt19937 random(0);
  std::vector<Variable> p = {
      Scalar(1), Variable::Parameter(
                     Random({2 + rank.index(), 3 - rank.index()}, random))};
  if (in_count) p.resize(1 + rank.index());
  return DataParallel::Create(group, p).status();
}

TEST(DataParallelTest, DifferentModelsAreRefusedOnEveryRank) {
  EXPECT_THAT(
      RunRanks(2, BuildDifferentModels, false),
      ElementsAre(FailsWith(StatusCode::kFailedPrecondition,
                            "parameter 1: rank 0 has float32\\[2, 3\\]"),
                  FailsWith(StatusCode::kFailedPrecondition,
                            "parameter 1: rank 1 has float32\\[3, 2\\]")));
  EXPECT_THAT(
      RunRanks(2, BuildDifferentModels, true),
      Each(FailsWith(StatusCode::kFailedPrecondition, "number of parameters")));
}

absl::Status FailBackwardOnRankOne(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const std::vector<Variable> p = {Scalar(3), Scalar(5)};
  const Variable square = p[0] * p[0];
  if (rank.index() == 1) {
    TANDEM_RETURN_IF_ERROR(Backward(square));  // It frees the node.
  }
  TANDEM_ASSIGN_OR_RETURN(const DataParallel parallel,
                          DataParallel::Create(group, p));
  absl::Status status = Backward(square + p[1]);
  rank.Open("ended " + std::to_string(rank.index()));
  TANDEM_RETURN_IF_ERROR(rank.Await("ended 0"));
  return status;
}

TEST(DataParallelTest, FailedBackwardOnOneRankIsAnErrorOnAll) {
  EXPECT_THAT(
      RunRanks(2, FailBackwardOnRankOne),
      ElementsAre(
          FailsWith(StatusCode::kCancelled, "rank 1 .*backward of Multiply"),
          FailsWith(StatusCode::kFailedPrecondition, "^backward of Multiply")));
}

absl::StatusOr<std::tuple<size_t, bool, std::vector<double>, absl::Status>>
ReduceForeignGradients(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const ProcessGroup group, rank.Join());
  const Tensor like = Tensor::Empty({10}, DType::kFloat64).value();
  TANDEM_ASSIGN_OR_RETURN(
      Reducer reducer,
      Reducer::Create(group, {like, like, like},
                      {.bucket_bytes = rank.index() == 0 ? 160U : 1U}));
  for (size_t step = 0; step < 3; ++step) {
    const size_t index = rank.index() == 0 ? step : 2 - step;
    std::fill_n(reducer.gradient(index).data<double>(), 10,
                10 * index + rank.index());
    TANDEM_RETURN_IF_ERROR(reducer.MarkReady(index));
  }
  const absl::Status twice = reducer.MarkReady(1);
  TANDEM_RETURN_IF_ERROR(reducer.Finish());
  std::vector<double> averages(3);
  for (size_t index = 0; index < 3; ++index) {
    averages[index] = reducer.gradient(index).data<double>()[9];
  }
  return std::tuple(
      reducer.num_buckets(),
      reducer.gradient(0).storage().allocator() == group.allocator(), averages,
      twice);
}

TEST(ReducerTest, AveragesInTheGroupsMemoryWhateverTheOrderOfGradients) {
  EXPECT_THAT(RunRanks(2, ReduceForeignGradients),
              Each(IsOkAndHolds(FieldsAre(
                  2, true, ElementsAre(0.5, 10.5, 20.5),
                  FailsWith(StatusCode::kFailedPrecondition, "twice")))));
}

}  // namespace
}  // namespace tandem::test
