// Uses what //autograd and //autograd:variable declared in release 0.1.0.

#include "tandem/autograd/autograd.h"

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/autograd/backward.h"
#include "tandem/autograd/checkpoint.h"
#include "tandem/autograd/function.h"
#include "tandem/autograd/grad_check.h"
#include "tandem/autograd/matmul.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/optimizers.h"
#include "tandem/autograd/scopes.h"
#include "tandem/autograd/variable.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

using autograd::Variable;
using autograd::Variables;

TEST(AutogradTest, Variables) {
  const Variable x = Variable::Parameter(Floats({2}), "weight");
  EXPECT_TRUE(x.status().ok() && x.requires_grad() && x.shape()[0] == 1);
  EXPECT_FALSE(x.Detach().requires_grad() || x.Detach().IsSameAs(x));
  EXPECT_FALSE(Variable::Constant(x.value()).requires_grad());
  EXPECT_FALSE(Variable().status().ok());
  EXPECT_TRUE(absl::IsDataLoss((Variable::Failed(DataLoss("a")) + x).status()));
  EXPECT_FALSE(Variable::Failed(DataLoss("a"), x.edge()).status().ok());
  EXPECT_TRUE(Variable::FromGradient(Variable(x).ToGradient()).IsSameAs(x));
  EXPECT_TRUE(autograd::ToGraphviz({x}).find("weight") != std::string::npos);

  int accumulations = 0;
  const int id = x.OnGradient([](const Variable& g) { return 2 * g; }).value();
  EXPECT_TRUE(x.OnAccumulated([&] {
                 ++accumulations;
                 return absl::OkStatus();
               }).ok());
  EXPECT_TRUE(Succeeds(autograd::Backward(3 * x)));
  x.RemoveHook(id);
  EXPECT_TRUE(
      Succeeds(autograd::Backward(Variable::Computed(Floats({0}), x.edge()))));
  EXPECT_TRUE(Holds(x.grad().value(), {7}));
  EXPECT_EQ(accumulations, 2);
  x.ClearGrad();
  EXPECT_FALSE(x.grad().has_value());
}

// A result of an operation, and the elements that it must have.
struct Expected {
  Variable result;
  std::vector<float> elements;
};

TEST(AutogradTest, Operations) {
  autograd::LimitMatMulThreads(1);
  const Variable x = Variable::Constant(Floats({4}));
  const Variable y = Variable::Constant(Floats({-2}));
  const Variable m =
      autograd::Reshape(Variable::Constant(Floats({1, 2, 3, 4})), {2, -1});
  std::vector<int64_t> indices = {1, 0};
  const Tensor labels = Tensor::Borrow(absl::MakeSpan(indices));
  const std::vector<Expected> cases = {
      {x + y, {2}},
      {x - y, {6}},
      {x * y, {-8}},
      {x / y, {-2}},
      {-x, {-4}},
      {x + 1, {5}},
      {1 + x, {5}},
      {x - 1, {3}},
      {1 - x, {-3}},
      {x * 2, {8}},
      {2 * x, {8}},
      {x / 2, {2}},
      {2 / x, {0.5}},
      {autograd::Exp(y), {0.1353}},
      {autograd::Log(x), {1.3863}},
      {autograd::Sqrt(x), {2}},
      {autograd::Pow(x, 2), {16}},
      {autograd::Relu(y), {0}},
      {autograd::Sigmoid(y), {0.1192}},
      {autograd::Tanh(y), {-0.9640}},
      {autograd::Gelu(y), {-0.0455}},
      {autograd::Silu(y), {-0.2384}},
      {autograd::Sum(m), {10}},
      {autograd::Sum(m, {0}), {4, 6}},
      {autograd::Sum(m, {1}, /*keep_dims=*/true) + m, {4, 5, 10, 11}},
      {autograd::Mean(m), {2.5}},
      {autograd::Mean(m, {0}), {2, 3}},
      {autograd::Mean(m, {1}, /*keep_dims=*/true) + m, {2.5, 3.5, 6.5, 7.5}},
      {autograd::Softmax(m), {0.2689, 0.7311, 0.2689, 0.7311}},
      {autograd::Softmax(m, 0), {0.1192, 0.1192, 0.8808, 0.8808}},
      {autograd::LogSoftmax(m), {-1.3133, -0.3133, -1.3133, -0.3133}},
      {autograd::LogSoftmax(m, 0), {-2.1269, -2.1269, -0.1269, -0.1269}},
      {autograd::CrossEntropy(m, labels), {0.8133}},
      {autograd::CrossEntropy(m, labels, /*ignored=*/0), {0.3133}},
      {autograd::Embedding(m, labels), {3, 4, 1, 2}},
      {autograd::Transpose(m), {1, 3, 2, 4}},
      {autograd::Transpose(m, 0, 1), {1, 3, 2, 4}},
      {autograd::Slice(m, 1, 0, 1), {1, 3}},
      {autograd::Expand(x, {2}), {4, 4}},
      {autograd::Concatenate({x, y}, 0), {4, -2}},
      {autograd::CopyTo(x, Allocator()), {4}},
      {autograd::MatMul(m, m), {7, 10, 15, 22}}};
  for (size_t i = 0; i < cases.size(); ++i) {
    EXPECT_TRUE(Holds(cases[i].result.value(), cases[i].elements))
        << "case " << i << ": " << cases[i].result.status();
  }
}

TEST(AutogradTest, Passes) {
  const Variable x = Variable::Parameter(Floats({3}));
  const Variable square = x * x;
  const autograd::BackwardOptions options = {
      .keep_graph = true, .inputs = {x}, .stream = Stream()};
  const std::vector<autograd::Output> outputs = {
      {.value = square, .gradient = Variable::Constant(Floats({10}))}};
  const std::vector<autograd::Output> linear = {{x + 1, std::nullopt}};
  EXPECT_TRUE(Succeeds(autograd::Backward(square, options)));
  EXPECT_TRUE(Succeeds(autograd::Backward(outputs, options)));
  EXPECT_TRUE(autograd::PrepareBackward(outputs, options).value()->Run().ok());
  EXPECT_TRUE(autograd::PrepareBackward(linear).ok());
  EXPECT_TRUE(Succeeds(autograd::Backward(linear)));
  EXPECT_TRUE(Holds(x.grad().value(), {127}));

  const autograd::GradientOptions twice = {.keep_graph = true,
                                           .create_graph = true,
                                           .allow_unused = true,
                                           .stream = Stream()};
  const Variable slope = autograd::Gradients(square, {x}, twice).value()[0];
  EXPECT_TRUE(Holds(autograd::Gradients(slope, {x}).value()[0].value(), {2}));
  EXPECT_TRUE(autograd::Gradients(outputs, {x}, twice).ok());
  EXPECT_TRUE(
      Holds(autograd::Gradients(outputs, {x}).value()[0].value(), {60}));
}

TEST(AutogradTest, Checkpoints) {
  const Variable x = Variable::Parameter(Floats({3}));
  int calls = 0;
  const Variable square = autograd::Checkpoint(
      [&](const Variable& input) {
        ++calls;
        return (input + 0) * input;  // The sum is what must be recomputed.
      },
      x);
  const Variables cube = autograd::Checkpoint(
      [](absl::Span<const Variable> in) { return Variables{in[0] * in[1]}; },
      {square, x});
  EXPECT_TRUE(Succeeds(autograd::Backward(cube[0])));
  EXPECT_TRUE(Holds(x.grad().value(), {27}));
  EXPECT_EQ(calls, 2);
}

TEST(AutogradTest, Scopes) {
  const Variable x = Variable::Parameter(Floats({-1}));
  const autograd::StreamScope on_cpu{Stream()};
  const autograd::NoGradScope no_grad;
  EXPECT_FALSE((x + x).requires_grad());
  const autograd::GradScope grad;
  EXPECT_TRUE((x + x).requires_grad());
  const autograd::NanCheckScope check_nan;
  EXPECT_TRUE(absl::IsOutOfRange(autograd::Log(x).status()));
}

// Squares its input, with only the methods that a Function must have.
class Square : public autograd::Function {
 public:
  std::string_view name() const override { return "Square"; }

  absl::StatusOr<Variables> Forward(
      ForwardContext& context, absl::Span<const Variable> inputs) override {
    EXPECT_TRUE(context.stream.is_cpu());
    context.saved = {inputs[0]};
    return Variables{inputs[0] * inputs[0]};
  }

  absl::StatusOr<InputGradients> Backward(
      const BackwardContext& context,
      absl::Span<const Variable> gradients) const override {
    EXPECT_TRUE(context.stream.is_cpu() && context.needs[0]);
    EXPECT_FALSE(context.pass.options().check_nan);
    return InputGradients{2 * context.saved[0] * gradients[0]};
  }
};

// Overrides the optional methods too, and keeps the error for which it was
// skipped in a status of the caller's.
class FullSquare final : public Square {
 public:
  explicit FullSquare(absl::Status* skipped) : skipped_(skipped) {}

  int num_results() const override { return 1; }
  bool has_second_derivative() const override { return true; }
  bool is_collective() const override { return false; }
  void OnSkipped(const absl::Status& error) override { *skipped_ = error; }

 private:
  absl::Status* skipped_;
};

TEST(AutogradTest, FunctionsOfOnesOwn) {
  absl::Status skipped;
  const auto minimal = [](absl::Span<const Variable> inputs) {
    return autograd::Call(std::make_unique<Square>(), inputs)[0];
  };
  const auto full = [&](absl::Span<const Variable> inputs) {
    return autograd::Call(std::make_unique<FullSquare>(&skipped), inputs)[0];
  };
  std::vector<double> values = {1, 2};
  const Tensor input = Tensor::Borrow(absl::MakeSpan(values));
  const autograd::GradCheckOptions options = {
      .order = 2, .step = 1e-6, .tolerance = 1e-5};
  EXPECT_TRUE(Succeeds(autograd::GradCheck(minimal, {input})));
  EXPECT_TRUE(Succeeds(autograd::GradCheck(full, {input}, options)));
  full({Variable::Failed(DataLoss("a"))});
  EXPECT_TRUE(absl::IsDataLoss(skipped));
}

TEST(AutogradTest, FunctionsCanBeCalledDirectly) {
  const Variable x = Variable::Parameter(Floats({3}));
  Square square;
  autograd::Function::ForwardContext forward = {.stream = Stream(),
                                                .saved = {}};
  EXPECT_TRUE(square.Forward(forward, {x}).ok());
  const auto pass = autograd::PrepareBackward({{x, std::nullopt}}).value();
  const autograd::Function::BackwardContext backward = {.stream = Stream(),
                                                        .saved = forward.saved,
                                                        .needs = {true},
                                                        .pass = *pass};
  EXPECT_TRUE(Holds(square.Backward(backward, {x}).value()[0]->value(), {18}));
}

// Plain gradient descent on parameters of one element. Its state counts the
// steps.
class CountingDescent final : public autograd::Optimizer {
 public:
  explicit CountingDescent(Variables parameters)
      : Optimizer("CountingDescent", std::move(parameters),
                  /*learning_rate=*/1) {}

 private:
  absl::Status CheckOptions() const override { return absl::OkStatus(); }
  absl::StatusOr<std::vector<Tensor>> NewState(
      const Tensor& /*value*/) const override {
    return std::vector{Floats({0})};
  }
  absl::Status Update(const Tensor& value, const Tensor& grad,
                      absl::Span<const Tensor> state) const override {
    *value.data<float>() -= learning_rate() * *grad.data<float>();
    ++*state[0].data<float>();
    return absl::OkStatus();
  }
};

TEST(AutogradTest, Optimizers) {
  const Variable x = Variable::Parameter(Floats({10}));
  EXPECT_TRUE(Succeeds(autograd::Backward(2 * x)));
  CountingDescent own({x});
  own.set_learning_rate(0.5);
  EXPECT_TRUE(Succeeds(own.Step()));
  EXPECT_TRUE(Succeeds(own.Step({Floats({4})})));
  EXPECT_TRUE(Holds(own.parameters()[0].value(), {7}));
  EXPECT_TRUE(Holds(own.state().value().at(0), {2}));

  static_assert(std::movable<autograd::Sgd> && std::movable<autograd::Adam>);
  autograd::Sgd sgd({x}, autograd::SgdOptions());
  sgd = autograd::Sgd({x}, {.learning_rate = 1,
                            .momentum = 0.5,
                            .weight_decay = 0,
                            .nesterov = true});
  EXPECT_TRUE(Succeeds(sgd.Step()));
  EXPECT_TRUE(Holds(x.value(), {4}));

  autograd::Adam adam({x}, {.learning_rate = 1,
                            .beta1 = 0.9,
                            .beta2 = 0.999,
                            .epsilon = 1e-8,
                            .weight_decay = 0.25,
                            .decouple_weight_decay = true});
  EXPECT_TRUE(Succeeds(adam.Step()));
  EXPECT_TRUE(Holds(x.value(), {2}));
  adam.ClearGrads();
  EXPECT_FALSE(x.grad().has_value());
}

}  // namespace
}  // namespace tandem::compatibility
