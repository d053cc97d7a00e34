// Tests optimizers whose parameters share memory with each other, or with the
// gradients.

#include <vector>

#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

// Holds four numbers, of which the tests make overlapping views.
class SharedMemoryTest : public ::testing::Test {
 protected:
  Tensor Part(int64_t begin, int64_t end) const {
    return memory_.Slice(0, begin, end).value();
  }
  Variable ParameterOn(int64_t begin, int64_t end) const {
    return Variable::Parameter(Part(begin, end));
  }
  void ExpectMemory(const std::vector<double>& expected) const {
    EXPECT_EQ(Values(memory_), expected);
  }

  const Tensor memory_ = TensorOf({4}, {8, 16, 24, 32});
  const Tensor ones_ = TensorOf({2}, {1, 1});
};

TEST_F(SharedMemoryTest, TiedParametersAreUpdatedOnceByTheSumOfTheirGradients) {
  autograd::Sgd sgd({ParameterOn(0, 2), ParameterOn(2, 4), ParameterOn(0, 2)},
                    {.learning_rate = 1, .weight_decay = 0.5});
  ASSERT_OK(sgd.Step({ones_, ones_, ones_}));
  ExpectMemory({2, 6, 11, 15});
  ASSERT_OK(sgd.Step({std::nullopt, std::nullopt, ones_}));
  ExpectMemory({0, 2, 11, 15});
  EXPECT_THAT(Values(ones_), ::testing::Each(1));
}

TEST_F(SharedMemoryTest, AdamTakesOneStepOnTiedParameters) {
  const Variables tied = {ParameterOn(0, 2), ParameterOn(0, 2)};
  autograd::Adam adam(tied, {.learning_rate = 1});
  ASSERT_OK(Backward(Sum(tied[0] + tied[1])));
  ASSERT_OK(adam.Step());
  EXPECT_NEAR(Values(memory_)[0], 7, 1e-4);
  EXPECT_THAT(Grad(tied[0]), ::testing::Each(1));
}

TEST_F(SharedMemoryTest, OnlyUpdatesThatAddUpMayOverlapInPart) {
  const Variables parameters = {ParameterOn(0, 2), ParameterOn(1, 3)};
  const auto refused = FailsWith(absl::StatusCode::kInvalidArgument,
                                 "parameters 0 and 1 overlap");
  EXPECT_THAT(
      autograd::Adam(parameters, {.weight_decay = 1}).Step({ones_, ones_}),
      refused);
  EXPECT_THAT(
      autograd::Sgd(parameters, {.weight_decay = 1}).Step({ones_, ones_}),
      refused);
  ASSERT_OK(autograd::Sgd(parameters, {.learning_rate = 1, .momentum = 0.5})
                .Step({ones_, ones_}));
  ExpectMemory({7, 14, 23, 32});
  ASSERT_OK(
      autograd::Adam(parameters, {.learning_rate = 1}).Step({ones_, ones_}));
  EXPECT_NEAR(Values(memory_)[1], 12, 1e-4);
}

TEST_F(SharedMemoryTest, GradientsInParametersAreReadBeforeTheStep) {
  autograd::Sgd sgd({ParameterOn(0, 2), ParameterOn(2, 4)},
                    {.learning_rate = 1});
  ASSERT_OK(sgd.Step({Part(2, 4), Part(0, 2)}));
  ExpectMemory({-16, -16, 16, 16});
  ASSERT_OK(sgd.Step({Part(0, 1).Expand({2}).value(), Part(1, 3)}));
  ExpectMemory({0, 0, 32, 0});
}

TEST_F(SharedMemoryTest, GradientsInTheStateAreReadBeforeTheStep) {
  autograd::Sgd sgd({ParameterOn(0, 2), ParameterOn(2, 4)},
                    {.learning_rate = 1, .momentum = 1});
  ASSERT_OK(sgd.Step({ones_, std::nullopt}));
  ASSERT_OK(sgd.Step({ones_, sgd.state().value()[0]}));
  ExpectMemory({5, 13, 23, 31});
}

}  // namespace
}  // namespace tandem::test
