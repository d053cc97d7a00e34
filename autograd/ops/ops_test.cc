// Tests the values, derivatives and errors of the operations, and the
// optimizers.

#include <cmath>
#include <limits>
#include <map>
#include <string>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using autograd::Adam;
using autograd::GradCheck;
using autograd::Sgd;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Pointwise;
using Inputs = absl::Span<const Variable>;

// Matches a vector whose elements are each within `tolerance` of `values`.
auto Near(const std::vector<double>& values, double tolerance = 1e-6) {
  return Pointwise(DoubleNear(tolerance), values);
}

// Returns a float32 constant on the CPU.
Variable Const(absl::Span<const int64_t> shape,
               const std::vector<float>& values) {
  return Variable::Constant(TensorOf(shape, values));
}

// A function whose derivatives are to be checked, and the shapes of its inputs.
struct Case {
  std::vector<Dims> shapes;
  std::function<Variable(Inputs)> function;
};

// Returns a named case for every operation. The inputs will be random numbers
// from -1 to 1, so some cases shift them into the operation's domain.
std::map<std::string, Case> EveryOperation() {
  const auto unary = [](Variable (*function)(const Variable&)) {
    return Case{{{2, 3}}, [=](Inputs x) { return function(x[0]); }};
  };
  const auto product = [](Dims a, Dims b) {
    return Case{{std::move(a), std::move(b)},
                [](Inputs x) { return MatMul(x[0], x[1]); }};
  };
  const Tensor indices = TensorOf<int64_t>({2, 2}, {2, 0, 2, 1});
  return {
      {"Add", {{{2, 1, 3}, {2, 1}}, [](Inputs x) { return x[0] + x[1]; }}},
      {"Subtract", {{{3}, {2, 3}}, [](Inputs x) { return x[0] - x[1]; }}},
      {"Multiply",
       {{{2, 1}, {1, 3}}, [](Inputs x) { return x[0] * x[1] * x[0]; }}},
      {"Divide", {{{2, 3}, {}}, [](Inputs x) { return x[0] / (x[1] + 2); }}},
      {"Numbers",
       {{{3}},
        [](Inputs x) { return 2 / (3 - x[0] / 2) * -(2 * (1 + x[0] - 4)); }}},
      {"Exp", unary(autograd::Exp)},
      {"Log", {{{3}}, [](Inputs x) { return Log(x[0] + 2); }}},
      {"Sqrt", {{{3}}, [](Inputs x) { return Sqrt(x[0] + 2); }}},
      {"Pow",
       {{{3}},
        [](Inputs x) {
          return Pow(x[0], 3) + Pow(x[0] + 2, -0.5) + Pow(x[0], 0);
        }}},
      {"Relu", {{{6}}, [](Inputs x) { return Relu(x[0]) * x[0]; }}},
      {"Sigmoid", unary(autograd::Sigmoid)},
      {"Tanh", unary(autograd::Tanh)},
      {"Gelu", unary(autograd::Gelu)},
      {"Silu", unary(autograd::Silu)},
      {"Sum", unary(autograd::Sum)},
      {"Mean", unary(autograd::Mean)},
      {"SumOver", {{{2, 3, 2}}, [](Inputs x) { return Sum(x[0], {0, -1}); }}},
      {"MeanOver",
       {{{2, 3, 2}}, [](Inputs x) { return Mean(x[0], {1}, true); }}},
      {"Softmax",
       {{{2, 3}}, [](Inputs x) { return Softmax(x[0]) + Softmax(x[0], 0); }}},
      {"LogSoftmax",
       {{{2, 3}},
        [](Inputs x) { return LogSoftmax(x[0]) + LogSoftmax(x[0], 0); }}},
      {"CrossEntropy",
       {{{2, 2, 3}}, [=](Inputs x) { return CrossEntropy(x[0], indices, 1); }}},
      {"Embedding",
       {{{4, 2}}, [=](Inputs x) { return Embedding(x[0], indices); }}},
      {"Reshape",
       {{{2, 3}}, [](Inputs x) { return Reshape(Transpose(x[0]), {-1, 3}); }}},
      {"Slice", {{{2, 4}}, [](Inputs x) { return Slice(x[0], -1, 1, 3); }}},
      {"Expand", {{{2, 1}}, [](Inputs x) { return Expand(x[0], {2, 2, 3}); }}},
      {"Concatenate",
       {{{2, 1}, {2, 0}, {2, 2}},
        [](Inputs x) {
          return autograd::Concatenate({x[0], x[1], x[2], x[0]}, 1);
        }}},
      {"CopyTo",
       {{{3}},
        [](Inputs x) {
          return CopyTo(CopyTo(x[0], {}), x[0].value().storage().allocator());
        }}},
      {"Checkpoint",
       {{{3}, {3}},
        [](Inputs x) {
          return autograd::Checkpoint(
              [w = x[1]](const Variable& h) { return Tanh(h * w) * h; },
              Exp(x[0]));
        }}},
      {"MatMul", product({2, 3}, {3, 2})},
      {"MatMulOfVectors", product({3}, {3})},
      {"MatMulByVector", product({2, 2, 3}, {3})},
      {"MatMulOfVectorByStack", product({3}, {2, 3, 2})},
      {"MatMulOfStackByMatrix", product({2, 2, 3}, {3, 1})},
      {"MatMulOfStacks", product({2, 1, 1, 2}, {3, 2, 2})},
  };
}

TEST(GradientTest, EveryOperationToSecondOrderOnTheCpuAndOnStreams) {
  const Allocator on_streams =
      allocator::CachingAllocator::Create(Device::HostStreams()).value();
  for (const auto& [name, each] : EveryOperation()) {
    for (const Allocator& allocator : {Allocator(), on_streams}) {
      std::mt19937 random(1);
      std::vector<Tensor> doubles;
      std::vector<Tensor> floats;
      for (const Dims& shape : each.shapes) {
        doubles.push_back(Random(shape, random, allocator));
        floats.push_back(Random<float>(shape, random, allocator));
      }
      EXPECT_OK(GradCheck(each.function, doubles, {.order = 2})) << name;
      EXPECT_OK(
          GradCheck(each.function, floats, {.step = 1e-3, .tolerance = 5e-3}))
          << name;
    }
  }
}

// Applies twelve random operations, each to earlier values, and returns the
// last result. Every value is [2, 2], and some are never used.
Variable RandomGraph(int seed, Inputs inputs) {
  std::mt19937 random(seed);
  Variables values(inputs.begin(), inputs.end());
  for (int step = 0; step < 12; ++step) {
    const Variable a = values[values.size() - 1 - random() % 3];
    const Variable b = values[random() % values.size()];
    const std::vector<std::function<Variable()>> choices = {
        [&] { return a + b; },
        [&] { return Tanh(a * b); },
        [&] { return a / (b * b + 1); },
        [&] { return Sigmoid(MatMul(a, Transpose(b))); },
        [&] { return Softmax(a, 0) - Mean(b, {1}, true); },
        [&] { return Slice(autograd::Concatenate({a, Gelu(b)}, 0), 0, 1, 3); },
        [&] { return Reshape(Transpose(a), {2, 2}) * Sum(Silu(b)) / 4; },
        [&] {
          return autograd::Checkpoint(
              [b](const Variable& x) { return Tanh(x * x) * b; }, a);
        }};
    values.push_back(choices[random() % choices.size()]());
  }
  return values.back();
}

TEST(GradientTest, RandomGraphs) {
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    EXPECT_OK(GradCheck([&](Inputs x) { return RandomGraph(seed, x); },
                        {Random({2, 2}, random), Random({2, 2}, random),
                         Random({2, 2}, random)},
                        {.order = 2}))
        << "seed " << seed;
  }
}

TEST(GradientTest, TheCheckFindsAWrongDerivativeOfEitherOrder) {
  const Tensor x = TensorOf<double>({2}, {0.5, 2});
  EXPECT_THAT(GradCheck([](Inputs in) { return in[0] * in[0].Detach(); }, {x}),
              FailsWith(StatusCode::kFailedPrecondition,
                        "order 1, element 0 of input 0"));
  // The tangent to x^2 at x0, x0^2 + 2 x0 (x - x0), has the right value and
  // first derivative there, but not the right second derivative.
  const auto tangent = [](Inputs in) {
    const Variable at = in[0].Detach();
    return at * at + 2 * at * (in[0] - at);
  };
  EXPECT_OK(GradCheck(tangent, {x}));
  EXPECT_THAT(GradCheck(tangent, {x}, {.order = 2}),
              FailsWith(StatusCode::kFailedPrecondition, "order 2"));
  EXPECT_OK(
      GradCheck([](Inputs in) { return Gelu(in[0]); }, {x}, {.order = 3}));
}

TEST(ValueTest, Elementwise) {
  const Variable x = Const({3}, {-1, 0, 2});
  EXPECT_THAT(Values((x - Const({2, 1}, {1, 2})) / Const({}, {2})),
              ElementsAre(-1, -0.5, 0.5, -1.5, -1, 0));
  EXPECT_THAT(Values(6 / (3 - x) + x * x), ElementsAre(2.5, 2, 10));
  EXPECT_TRUE(std::signbit(Values(-x)[1]));
  EXPECT_THAT(Values(Relu(x)), ElementsAre(0, 0, 2));
  EXPECT_THAT(Values(Sigmoid(x * 100)), Near({0, 0.5, 1}));
  EXPECT_THAT(Values(Tanh(x)), Near({-0.7615942, 0, 0.9640276}));
  EXPECT_THAT(Values(Gelu(x)), Near({-0.1586553, 0, 1.9544997}));
  EXPECT_THAT(Values(Silu(x)), Near({-0.2689414, 0, 1.7615942}));
  EXPECT_THAT(Values(Log(Exp(x)) + Sqrt(Pow(x, 2))), Near({0, 0, 4}));
}

TEST(ValueTest, ShapesAndSums) {
  const Variable x = Const({2, 3}, {1, 2, 3, 4, 5, 6});
  EXPECT_THAT(Values(Reshape(Transpose(x), {-1})),
              ElementsAre(1, 4, 2, 5, 3, 6));
  EXPECT_THAT(Values(autograd::Concatenate({Slice(x, 1, 2, 3), x}, -1)),
              ElementsAre(3, 1, 2, 3, 6, 4, 5, 6));
  EXPECT_THAT(Values(Embedding(x, TensorOf<int64_t>({2}, {1, 1}))),
              ElementsAre(4, 5, 6, 4, 5, 6));
  EXPECT_THAT(Values(Sum(x, {0})), ElementsAre(5, 7, 9));
  EXPECT_THAT(Values(Mean(x, {-1})), Near({2, 5}));
  EXPECT_THAT(Mean(x, {-1}, true).shape(), ElementsAre(2, 1));
  EXPECT_THAT(Sum(x).shape(), ElementsAre());
  EXPECT_THAT(Values(Sum(Slice(x, 0, 0, 0), {0})), ElementsAre(0, 0, 0));
}

TEST(ValueTest, ALongSumInFloat32KeepsItsSmallTerms) {
  const Variable tenths = Expand(Const({2}, {0.1, 0.1}), {1'000'000, 2});
  EXPECT_THAT(Values(Sum(tenths, {0})), Near({1e5, 1e5}, 2));
  EXPECT_THAT(Values(Sum(tenths)), Near({2e5}, 4));
}

TEST(ValueTest, MatMulTakesAnyStrides) {
  for (const Variable& x :
       {Const({2, 3}, {1, 2, 3, 4, 5, 6}),
        Variable::Constant(TensorOf<double>({2, 3}, {1, 2, 3, 4, 5, 6}))}) {
    EXPECT_THAT(Values(MatMul(x, Transpose(x))), ElementsAre(14, 32, 32, 77));
    EXPECT_THAT(Values(MatMul(Slice(x, 1, 1, 3), Slice(x, 1, 0, 1))),
                ElementsAre(14, 29));
    EXPECT_THAT(Values(MatMul(Expand(Sum(x), {1, 2}), x)),
                ElementsAre(105, 147, 189));
    EXPECT_THAT(Values(MatMul(Reshape(x, {2, 1, 3}), Reshape(x, {2, 3, 1}))),
                ElementsAre(14, 77));
    EXPECT_THAT(Values(MatMul(Slice(x, 1, 0, 0), Slice(x, 0, 0, 0))),
                ElementsAre(0, 0, 0, 0, 0, 0));
  }
}

TEST(ValueTest, SoftmaxStaysFiniteOnHugeAndMaskedLogits) {
  const Variable x =
      Variable::Parameter(TensorOf({2, 2}, {1000, -INFINITY, 5, 5}));
  EXPECT_THAT(Values(Softmax(x)), ElementsAre(1, 0, 0.5, 0.5));
  const Variable loss = CrossEntropy(x, TensorOf<int64_t>({2}, {0, 1}));
  EXPECT_THAT(Values(loss), Near({std::log(2.0) / 2}));
  ASSERT_OK(Backward(loss));
  EXPECT_THAT(Grad(x), Near({0, 0, 0.25, -0.25}));
  EXPECT_THAT(Values(CrossEntropy(x, TensorOf<int64_t>({2}, {-100, 1}), -100)),
              Near({std::log(2.0)}));
}

TEST(ErrorTest, NamesTheOperationAndTheValues) {
  const Variable pair = Variable::Parameter(TensorOf({2}, {1, 2}));
  const Variable row = Variable::Parameter(TensorOf({1, 3}, {1, 2, 3}));
  const Allocator on_streams =
      allocator::CachingAllocator::Create(Device::HostStreams()).value();
  const Tensor three = TensorOf<int64_t>({1}, {3});
  for (
      const auto& [result, message] :
      std::vector<std::pair<Variable, std::string>>{
          {Sum(MatMul(row, Relu(pair + row))),
           "Add: float32[2] and float32[1, 3] do not broadcast"},
          {pair * Variable::Constant(TensorOf<double>({}, {1})),
           "Multiply: float32[2] and float64[] differ in type"},
          {pair - CopyTo(pair, on_streams),
           "Subtract: float32[2] on cpu and float32[2] on host streams are on"},
          {Exp(Variable::Constant(three)), "Exp: int64[1] is neither"},
          {Variable::Parameter(three), "Parameter: int64[1] is neither"},
          {MatMul(row, row),
           "MatMul: float32[1, 3] and float32[1, 3] do not fit"},
          {MatMul(Sum(row), row), "MatMul: float32[] and"},
          {Sum(row, {2}), "Sum: float32[1, 3] has no dimension 2"},
          {Mean(row, {1, -1}),
           "Mean: dimension 1 of float32[1, 3] is given twice"},
          {Softmax(row, -3), "Softmax: float32[1, 3] has no dimension -3"},
          {CrossEntropy(row, three),
           "CrossEntropy: element 0 of the labels is 3, and must be from 0 to "
           "2"},
          {CrossEntropy(pair, three), "CrossEntropy: the logits must be"},
          {Embedding(row, three), "Embedding: element 0 of the indices is 3"},
          {Embedding(row, pair.value()),
           "Embedding: the indices must be int64 on the CPU, unlike "
           "float32[2]"},
          {Embedding(pair, three),
           "Embedding: the table must be [rows, width], and is float32[2]"},
          {Reshape(row, {2, -1}),
           "Reshape: float32[1, 3] does not fit the shape [2, -1]"},
          {Reshape(row, {-1, -1}),
           "Reshape: the shape [-1, -1] has a negative extent"},
          {Transpose(pair), "Transpose: float32[2] has no dimension -2"},
          {Slice(row, 1, 2, 4),
           "Slice: [2, 4) is not a range of dimension 1 of float32[1, 3]"},
          {Expand(row, {2}), "Expand: float32[1, 3] does not broadcast to [2]"},
          {autograd::Concatenate({row, pair}, 1),
           "Concatenate: float32[1, 3] and float32[2] cannot be joined"},
          {autograd::Concatenate({}, 0), "Concatenate: there are no parts"}}) {
    const absl::Status status = Backward(result);
    EXPECT_EQ(status.code(), StatusCode::kInvalidArgument) << message;
    EXPECT_THAT(std::string(status.message()), ::testing::StartsWith(message));
  }
  EXPECT_THAT(Backward(pair),
              FailsWith(StatusCode::kInvalidArgument, "one element"));
  EXPECT_THAT(Backward(Const({}, {1})),
              FailsWith(StatusCode::kInvalidArgument, "no parameter"));
  EXPECT_THAT(Backward(pair + Variable()),
              FailsWith(StatusCode::kFailedPrecondition, "never assigned"));
  EXPECT_FALSE(pair.grad().has_value());
}

// Minimises x * x from x = 1 for three steps, and returns x. Also checks that a
// parameter with no gradient stays unchanged.
template <typename Optimizer, typename Options>
double ValueAfterThreeSteps(const Options& options) {
  const Variable x = Variable::Parameter(TensorOf<double>({}, {1}));
  const Variable unused = Scalar(5);
  Optimizer optimizer({x, unused}, options);
  for (int step = 0; step < 3; ++step) {
    EXPECT_OK(Backward(x * x));
    EXPECT_OK(optimizer.Step());
    optimizer.ClearGrads();
  }
  EXPECT_THAT(Values(unused), ElementsAre(5));
  return Values(x)[0];
}

TEST(OptimizerTest, GivesWhatPyTorchGives) {
  EXPECT_NEAR(ValueAfterThreeSteps<Sgd>(autograd::SgdOptions{0.1, 0, 0.5}),
              0.421875, 1e-12);
  EXPECT_NEAR(ValueAfterThreeSteps<Sgd>(autograd::SgdOptions{0.1, 0.9, 0.5}),
              -0.118125, 1e-12);
  EXPECT_NEAR(
      ValueAfterThreeSteps<Sgd>(autograd::SgdOptions{0.1, 0.9, 0.5, true}),
      -0.250171875, 1e-12);
  autograd::AdamOptions options = {.learning_rate = 0.1, .weight_decay = 0.5};
  EXPECT_NEAR(ValueAfterThreeSteps<Adam>(options), 0.701586272634353, 1e-12);
  options.decouple_weight_decay = true;
  EXPECT_NEAR(ValueAfterThreeSteps<Adam>(options), 0.574973930741597, 1e-12);
}

TEST(OptimizerTest, ADecayTooSmallToScaleByStillCounts) {
  const Variable x = Scalar(1);
  Sgd sgd({x}, {.learning_rate = 1, .weight_decay = 0x1p-26});
  // Without the decay, 1 - gradient is a tie that rounds back to 1.
  ASSERT_OK(sgd.Step({TensorOf({}, {0x1p-25F})}));
  EXPECT_THAT(Values(x), ElementsAre(1 - 0x1p-24));
  EXPECT_THAT(
      sgd.Step({TensorOf({1}, {1})}),
      FailsWith(StatusCode::kInvalidArgument, "cannot be the gradient"));
}

TEST(OptimizerTest, MovesNothingAfterAnError) {
  const Variable x = Scalar(1);
  ASSERT_OK(Backward(x * x));
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(Sgd({x, x}, {}).Step(), invalid("0 and 1 are the same"));
  EXPECT_THAT(Sgd({x, x + x}, {}).Step(), invalid("variable 1"));
  EXPECT_THAT(Sgd({x}, {.learning_rate = NAN}).Step(),
              invalid("learning rate"));
  EXPECT_THAT(Adam({x}, {.beta2 = 1}).Step(), invalid("^Adam: beta2"));
  EXPECT_THAT(Values(x), ElementsAre(1));
}

}  // namespace
}  // namespace tandem::test
