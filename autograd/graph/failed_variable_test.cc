// Tests that model code can go on using a Variable that has failed, and that
// the first error is the one that reaches the user.

#include <cmath>
#include <memory>
#include <utility>

#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

// Holds a valid [10, 4] parameter, and a lookup in it that has failed.
class FailedVariableTest : public ::testing::Test {
 protected:
  // Matches the error of `failed_`.
  static auto IsTheFirstError() {
    return FailsWith(absl::StatusCode::kInvalidArgument,
                     "Embedding: element 0 of the indices is 10");
  }

  const Variable table_ =
      Variable::Parameter(Tensor::Zeros({10, 4}, DType::kFloat32).value());
  const Variable failed_ = Embedding(table_, TensorOf<int64_t>({1}, {10}));
};

TEST_F(FailedVariableTest, ItsExtentsCanBeReadAndDividedBy) {
  for (const Variable& x : {failed_, Relu(failed_), Variable()}) {
    ASSERT_GE(x.shape().size(), 64);
    EXPECT_THAT(x.shape(), ::testing::Each(::testing::Gt(0)));
  }
  const int64_t width = failed_.shape()[1];
  EXPECT_THAT(Backward(Sum(Reshape(failed_, {8 / width, width}))),
              IsTheFirstError());
}

TEST_F(FailedVariableTest, ItsWidthCanBeSplitAmongHeads) {
  const absl::Span<const int64_t> shape = failed_.shape();
  for (const int64_t width : {shape[1], shape[2], shape[3], shape.back()}) {
    for (const int64_t heads : {2, 12, 64}) {
      const int64_t head_width = width / heads;
      ASSERT_GT(head_width, 0);
      EXPECT_THAT(
          Backward(Sum(Reshape(failed_, {width / head_width, head_width}))),
          IsTheFirstError());
    }
  }
  // Model code may make a mask of the same shape.
  EXPECT_OK(Tensor::Empty(shape, DType::kFloat32));
}

TEST_F(FailedVariableTest, AsALossItReadsAsNan) {
  for (const Variable& loss : {Sum(failed_), Variable()}) {
    EXPECT_EQ(loss.value().numel(), 0);
    ASSERT_NE(loss.value().data(), nullptr);
    EXPECT_TRUE(std::isnan(*loss.value().data<float>()));
    EXPECT_TRUE(std::isnan(*loss.value().data<double>()));
  }
}

TEST_F(FailedVariableTest, AnErrorThatItsExtentsCauseDoesNotHideItsOwn) {
  const Variable later = Reshape(table_, {failed_.shape()[0], 4});
  ASSERT_FALSE(later.status().ok());
  // This is made after `later`, but carries the older error.
  const Variable first = Relu(failed_).Detach();
  for (const Variable& result :
       {later + first, first * later, MatMul(later, first), Variable() - first,
        autograd::Concatenate({table_, later, first}, 0),
        autograd::Call(std::make_unique<BackwardProbe>(nullptr),
                       {later, first})[0],
        autograd::Call(nullptr, {first})[0]}) {
    EXPECT_THAT(result.status(), IsTheFirstError());
    EXPECT_THAT(Backward(later / result), IsTheFirstError());
  }
  EXPECT_THAT(autograd::Backward({{later}, {first}}), IsTheFirstError());
  EXPECT_THAT(autograd::Backward({{later, first}}), IsTheFirstError());
  EXPECT_THAT(Backward(first, {.inputs = {later}}), IsTheFirstError());
  EXPECT_THAT(Gradients(first, {later}), IsTheFirstError());
  EXPECT_THAT(Gradients(first, {table_.Detach()}), IsTheFirstError());
}

TEST_F(FailedVariableTest, NestedCheckpointsKeepItsError) {
  const auto inner = [](absl::Span<const Variable> x) {
    return Variables{Exp(x[0]), Sum(x[1])};
  };
  const auto outer = [&](const Variable& x) {
    return autograd::Checkpoint(inner, {x, failed_})[0];
  };
  EXPECT_THAT(Backward(autograd::Checkpoint(outer, Scalar(1))),
              IsTheFirstError());
}

// A user's node that gives a fixed gradient to its one operand.
class FixedGradientNode final : public autograd::engine::Node {
 public:
  FixedGradientNode(const Variable& operand, Variable gradient)
      : Node({operand.edge()}), gradient_(std::move(gradient)) {}

  std::string_view name() const override { return "FixedGradient"; }

 private:
  absl::Status Apply(autograd::engine::Step& step) override {
    step.operands()[0] = Variable(gradient_).ToGradient();
    return absl::OkStatus();
  }

  const Variable gradient_;
};

TEST_F(FailedVariableTest, AsAGradientItFailsThePass) {
  const auto with_failed_gradient = [&](const Variable& x) {
    return Variable::Computed(x.value(),
                              {MakeRef<FixedGradientNode>(x, failed_)});
  };
  const Variable x = Scalar(1);
  EXPECT_THAT(Gradients(with_failed_gradient(x), {x}), IsTheFirstError());
  ASSERT_THAT(Backward(with_failed_gradient(x)), IsTheFirstError());
  // The failed gradient is added to a valid one, in either order.
  EXPECT_THAT(Backward(with_failed_gradient(x) + x * 2), IsTheFirstError());
  EXPECT_THAT(Backward(x * 2 + with_failed_gradient(x)), IsTheFirstError());

  // Neither a custom function nor a hook gets to see it.
  const auto replace = [&](const auto&...) { return x.Detach(); };
  EXPECT_THAT(Backward(with_failed_gradient(BackwardProbe::On(x, replace))),
              IsTheFirstError());
  ASSERT_OK(x.OnGradient(replace));
  EXPECT_THAT(Backward(with_failed_gradient(x)), IsTheFirstError());
  EXPECT_FALSE(x.grad().has_value());
}

TEST_F(FailedVariableTest, TheErrorsOfAParameterNameIt) {
  const auto invalid = [](const char* pattern) {
    return FailsWith(absl::StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(Variable::Parameter(TensorOf<int64_t>({}, {1}), "bias").status(),
              invalid("^Parameter bias: int64"));
  EXPECT_THAT(
      Variable::Parameter(*TensorOf({}, {1}).Expand({2}), "bias").status(),
      invalid("^Parameter bias: .* repeats its elements"));
  const Variable bias = Variable::Parameter(TensorOf({}, {1}), "bias");
  EXPECT_THAT(autograd::Sgd({bias, bias}, {}).Step(),
              invalid("the same: Parameter bias"));
  EXPECT_THAT(autograd::Sgd({bias}, {}).Step({table_.value()}),
              invalid("^Sgd: Parameter bias .* cannot be the gradient"));
}

}  // namespace
}  // namespace tandem::test
