// Conformance cases for what DataParallel and its Reducer may be given: frozen
// weights, buffers, tied weights, and tensors that overlap.

#include <numeric>
#include <string>
#include <vector>

#include "tandem/autograd/ddp/data_parallel.h"
#include "tandem/autograd/testing/helpers.h"
#include "tandem/tests/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using autograd::ddp::Bucket;
using autograd::ddp::DataParallel;
using autograd::ddp::Reducer;
using ::testing::Each;
using ::testing::ElementsAre;

// Wraps a model that has constants of every layout, with values that differ
// between two ranks, and checks that they become rank 0's.
absl::Status ReplicateConstants(const Player& player) {
  const int first = 10 * player.index();
  const Variable weight = Scalar(1, player.allocator);
  const Variable frozen = Variable::Constant(
      TensorOf<float>({}, {static_cast<float>(first + 2)}, player.allocator));
  const Tensor matrix = *player.Counting(4, first).Reshape({2, 2});
  const Tensor row = player.Counting(2, first);
  TANDEM_ASSIGN_OR_RETURN(
      const DataParallel parallel,
      DataParallel::Create(player.group,
                           {frozen, Variable::Constant(*matrix.Slice(1, 0, 1)),
                            weight, Variable::Constant(player.Ints({})),
                            Variable::Constant(*row.Expand({3, 2}))}));
  EXPECT_THAT(IntsIn(matrix), ElementsAre(0, first + 1, 2, first + 3));
  EXPECT_THAT(IntsIn(row), ElementsAre(0, 1));
  EXPECT_THAT(Values(frozen), ElementsAre(2));
  EXPECT_THAT(parallel.reducer().buckets(), ElementsAre(ElementsAre(0)));

  // Only rank 1 makes a step, so Join gives every rank its buffers.
  Overwrite(row, BytesIn(player.Counting(2, first)));
  if (player.index() == 1) {
    TANDEM_RETURN_IF_ERROR(Backward(CopyTo(weight, {}) * CopyTo(frozen, {})));
    EXPECT_THAT(Grad(weight), ElementsAre(2));
    EXPECT_FALSE(frozen.grad().has_value());
  }
  TANDEM_RETURN_IF_ERROR(parallel.Join());
  EXPECT_THAT(IntsIn(row), ElementsAre(10, 11));

  // If the ranks made equally many steps, Join gives them rank 0's.
  Overwrite(row, BytesIn(player.Counting(2, first)));
  TANDEM_RETURN_IF_ERROR(parallel.Join());
  EXPECT_THAT(IntsIn(row), ElementsAre(0, 1));

  // Buffers that have changed can be made equal again.
  Overwrite(row, BytesIn(player.Counting(2, first + 5)));
  TANDEM_RETURN_IF_ERROR(parallel.BroadcastBuffers());
  EXPECT_THAT(IntsIn(row), ElementsAre(5, 6));

  // A model may have nothing but constants.
  const Tensor only = player.Ints({first});
  TANDEM_ASSIGN_OR_RETURN(
      const DataParallel all_frozen,
      DataParallel::Create(player.group, {Variable::Constant(only)}));
  EXPECT_THAT(IntsIn(only), ElementsAre(0));
  TANDEM_RETURN_IF_ERROR(all_frozen.Synchronize());
  return all_frozen.Join();
}

TEST_P(BackendTest, FrozenWeightsAndBuffersGetRankZerosValues) {
  EXPECT_THAT(Play<ReplicateConstants>(2), Each(IsOk()));
}

// Gives DataParallel lists on which two ranks disagree, and then one with tied
// weights on which they agree. Returns the tied weight's value and gradient.
absl::StatusOr<std::vector<double>> DisagreeAndThenTie(const Player& player) {
  const bool is_first = player.index() == 0;
  const Variable a = Scalar(is_first ? 3 : 4, player.allocator);
  const Variable b = Scalar(1, player.allocator);
  const auto expect_refusal = [&](const Variable& second, const char* pattern) {
    EXPECT_THAT(
        DataParallel::Create(player.group, {a, second}, {.names = {"a", "b"}})
            .status(),
        FailsWith(StatusCode::kFailedPrecondition,
                  std::string(R"(parameter 1 \(b\): rank . has )") + pattern));
  };
  expect_refusal(is_first ? b : b.Detach(),
                 is_first ? ".*, trainable" : ".*, frozen");
  expect_refusal(Variable::Constant(player.Counting(is_first ? 1 : 2, 0)),
                 is_first ? R"(int32\[1\])" : R"(int32\[2\])");
  expect_refusal(is_first ? a : b, is_first ? ".*a repeat of parameter 0" : "");
  expect_refusal((is_first ? a : b).Detach(),
                 is_first ? ".*in the memory of parameter 0" : "");

  TANDEM_ASSIGN_OR_RETURN(
      const DataParallel parallel,
      DataParallel::Create(player.group, {a, a, a.Detach()}));
  TANDEM_RETURN_IF_ERROR(Backward(a * (is_first ? 2 : 4)));
  return std::vector{Values(a)[0], Grad(a)[0]};
}

TEST_P(BackendTest, RanksMustAgreeOnWhatIsFrozenOrTied) {
  EXPECT_THAT(Play<DisagreeAndThenTie>(2),
              Each(IsOkAndHolds(ElementsAre(3, 3))));
}

// Checks the error for a list that cannot be overwritten with rank 0's values.
absl::Status ListUnwritableTensors(const Player& player) {
  const std::vector<float> values = {1, 2, 3};
  const Tensor read_only = Tensor::Borrow(absl::MakeConstSpan(values));
  EXPECT_THAT(
      DataParallel::Create(player.group, {Variable::Constant(read_only)})
          .status(),
      FailsWith(StatusCode::kInvalidArgument, "parameter 0: .*read-only"));
  return absl::OkStatus();
}

TEST_P(BackendTest, ReadOnlyParameterIsRefused) {
  EXPECT_THAT(Play<ListUnwritableTensors>(1), Each(IsOk()));
}

// Lists two parameters that share an element, and returns all three elements.
absl::StatusOr<std::vector<double>> ListOverlappingViews(const Player& player) {
  const auto first = static_cast<float>(10 * player.group.rank());
  const std::vector<float> values = {first, first + 1, first + 2};
  const Tensor whole = TensorOf({3}, values, player.allocator);
  TANDEM_RETURN_IF_ERROR(
      DataParallel::Create(player.group,
                           {Variable::Parameter(*whole.Slice(0, 0, 2)),
                            Variable::Parameter(*whole.Slice(0, 1, 3))})
          .status());
  return Values(Variable::Constant(whole));
}

TEST_P(BackendTest, ParametersThatOverlapGetRankZerosValues) {
  EXPECT_THAT(Play<ListOverlappingViews>(2),
              Each(IsOkAndHolds(ElementsAre(0, 1, 2))));
}

// Gives a Reducer a gradient and a hook's result that are views of the very
// bucket that they are written to. Returns the final gradient.
absl::StatusOr<std::vector<double>> ReduceViewsOfTheBucket(
    const Player& player) {
  std::vector<float> counting(16);
  std::iota(counting.begin(), counting.end(), 0);
  const Tensor matrix = TensorOf({4, 4}, counting, player.allocator);
  const auto reverse = [](const c10d::ProcessGroup&, const Bucket& bucket) {
    return Future<Tensor>(Tensor::View(bucket.values.storage(), {16}, {-1},
                                       15 * sizeof(float), DType::kFloat32));
  };
  TANDEM_ASSIGN_OR_RETURN(
      const auto reducer,
      Reducer::Create(player.group, {matrix}, {.hook = reverse}));
  TANDEM_RETURN_IF_ERROR(reducer->Add(0, matrix));
  TANDEM_RETURN_IF_ERROR(reducer->Add(0, *reducer->view(0).Transpose(0, 1)));
  TANDEM_RETURN_IF_ERROR(reducer->Add(0, reducer->view(0)));
  TANDEM_RETURN_IF_ERROR(reducer->MarkReady(0));
  EXPECT_THAT(reducer->Add(0, reducer->view(0)),
              FailsWith(StatusCode::kInvalidArgument, "is being averaged"));
  TANDEM_RETURN_IF_ERROR(reducer->Finish());
  return Values(reducer->view(0));
}

TEST_P(BackendTest, AGradientOrAHooksResultMayOverlapItsBucket) {
  EXPECT_THAT(Play<ReduceViewsOfTheBucket>(1),
              Each(IsOkAndHolds(ElementsAre(60, 50, 40, 30, 50, 40, 30, 20, 40,
                                            30, 20, 10, 30, 20, 10, 0))));
}

}  // namespace
}  // namespace tandem::test
