// Tests that a deferred gradient cannot be told from one that was computed at
// once.

#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

using ::testing::ElementsAre;

Variable ParameterOf(const Dims& shape, const std::vector<float>& values) {
  return Variable::Parameter(TensorOf(shape, values));
}

TEST(DeferredGradientTest, HooksAndCapturesSeeItWhole) {
  const Variable table = ParameterOf({3, 1}, {1, 2, 3});
  std::vector<double> seen;
  ASSERT_OK(table.OnGradient([&](const Variable& gradient) {
    seen = Values(gradient);
    return gradient;
  }));
  const Variable loss = Sum(
      MatMul(Variable::Constant(TensorOf({1, 3}, {10, 20, 30})), table) +
      Embedding(table, TensorOf<int64_t>({1}, {2})) + Slice(table, 0, 1, 2));
  ASSERT_OK_AND_ASSIGN(const Variables gradients, Gradients(loss, {table}));
  EXPECT_THAT(Values(gradients[0]), ElementsAre(10, 21, 31));
  EXPECT_THAT(seen, ElementsAre(10, 21, 31));
}

TEST(DeferredGradientTest, AnOptimizerInAHookDoesNotChangeAnotherGradient) {
  const Variables factors = {ParameterOf({1, 1}, {2}),
                             ParameterOf({1, 1}, {3})};
  for (const Variable& factor : factors) {
    ASSERT_OK(factor.OnAccumulated([value = factor.value()] {
      return value.CopyFrom(TensorOf({1, 1}, {0}));
    }));
  }
  ASSERT_OK(Backward(Sum(MatMul(factors[0], factors[1]))));
  EXPECT_THAT(Grad(factors[0]), ElementsAre(3));
  EXPECT_THAT(Grad(factors[1]), ElementsAre(2));
}

TEST(DeferredGradientTest, AHookMayRefillAnInputWhileATiedWeightWaits) {
  const Variable weight = ParameterOf({1, 2}, {1, 1});
  const Tensor input = TensorOf({1, 1}, {5});
  const Variable early = weight * 2;
  const Variable product = MatMul(Variable::Constant(input), weight);
  ASSERT_OK(early.OnGradient([&](const Variable& gradient) {
    EXPECT_OK(input.CopyFrom(TensorOf({1, 1}, {0})));
    return gradient;
  }));
  ASSERT_OK(Backward(Sum(early + product)));
  EXPECT_THAT(Grad(weight), ElementsAre(7, 7));
}

TEST(DeferredGradientTest, MayBeComputedFromTheSumThatItIsAddedTo) {
  const Variable table = ParameterOf({2, 1}, {0, 0});
  ASSERT_OK(
      Backward(Sum(table * Variable::Constant(TensorOf({2, 1}, {1, 10})))));
  const Variable swapped = Embedding(table, TensorOf<int64_t>({2}, {1, 0}));
  ASSERT_OK(autograd::Backward({{swapped, Variable::Constant(*table.grad())}}));
  EXPECT_THAT(Grad(table), ElementsAre(11, 11));
}

TEST(DeferredGradientTest, ANanCheckFindsItsNan) {
  const Variable table = ParameterOf({2, 1}, {0, 0});
  const Variable row = Embedding(table, TensorOf<int64_t>({1}, {1}));
  const Variable product =
      MatMul(Variable::Constant(TensorOf({1, 2}, {INFINITY, 0})), table);
  const autograd::NanCheckScope scope;
  EXPECT_OK(Backward(row));
  EXPECT_THAT(autograd::Backward(
                  {{product, Variable::Constant(TensorOf({1, 1}, {0}))}}),
              FailsWith(absl::StatusCode::kOutOfRange, "MatMul: .* operand 1"));
}

}  // namespace
}  // namespace tandem::test
