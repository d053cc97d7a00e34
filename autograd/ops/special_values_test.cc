// Tests the operations and optimizers on zeros, subnormals, huge values,
// infinities and NaN: first on chosen inputs, and then on random ones, against
// scalar formulas in float64.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numbers>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

using autograd::Backward;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsNan;
using Doubles = std::vector<double>;

// Returns a float32 parameter. Without a `shape` it has one dimension.
Variable FloatParameter(const Doubles& values, Dims shape = {}) {
  if (shape.empty()) shape = {std::ssize(values)};
  return Variable::Parameter(
      TensorOf(shape, std::vector<float>(values.begin(), values.end())));
}

TEST(SpecialValuesTest, DividingByANumberDivides) {
  EXPECT_THAT(Values(FloatParameter({0, 1e-39}) / 1e-39), ElementsAre(0, 1));
  const Variable x = FloatParameter(Doubles(19, 41));
  EXPECT_THAT(Values(x / 41), Each(1));
  ASSERT_OK(Backward({{x / 41, x.Detach()}}));
  EXPECT_THAT(Grad(x), Each(1));
  EXPECT_THAT(
      Values(Variable::Constant(TensorOf<double>({2}, {0, 1e-310})) / 1e-310),
      ElementsAre(0, 1));
}

TEST(SpecialValuesTest, TheMeanOfEqualValuesIsThatValue) {
  EXPECT_THAT(Values(Mean(FloatParameter(Doubles(41, 1)))), ElementsAre(1));
  // 3000 rows are enough to be summed in halves.
  const Variable huge = Expand(FloatParameter({0x1p127, 0x1p-149}), {3000, 2});
  EXPECT_THAT(Values(Mean(huge, {0})), ElementsAre(0x1p127, 0x1p-149));
  EXPECT_THAT(
      Values(Mean(Variable::Constant(TensorOf<double>({2}, {1e308, 1e308})))),
      ElementsAre(1e308));
  EXPECT_THAT(Values(Mean(Slice(huge, 0, 0, 0))), ElementsAre(IsNan()));
}

TEST(SpecialValuesTest, CrossEntropyDoesNotReadIgnoredRows) {
  const Variable x = FloatParameter({-INFINITY, -INFINITY, 5, 5}, {2, 2});
  ASSERT_OK(Backward(CrossEntropy(x, TensorOf<int64_t>({2}, {-1, 1}), -1)));
  EXPECT_THAT(Grad(x), ElementsAre(0, 0, 0.5, -0.5));

  // With every row ignored, PyTorch too gives a NaN loss and a zero gradient.
  x.ClearGrad();
  const Variable loss = CrossEntropy(x, TensorOf<int64_t>({2}, {-1, -1}), -1);
  EXPECT_THAT(Values(loss), ElementsAre(IsNan()));
  ASSERT_OK(Backward(loss));
  EXPECT_THAT(Grad(x), ElementsAre(0, 0, 0, 0));
}

TEST(SpecialValuesTest, AdamSurvivesAGradientWhoseSquareOverflows) {
  const Variable w = Scalar(1);
  autograd::Adam adam({w}, {});
  for (const auto& [gradient, expected] :
       {std::pair{2e19F, 0.999}, {1.0F, 0.99833}, {1.0F, 0.99781}}) {
    ASSERT_OK(adam.Step({TensorOf({}, {gradient})}));
    EXPECT_NEAR(Values(w)[0], expected, 5e-6);
  }
}

TEST(SpecialValuesTest, AdamKeepsAnInfiniteWeight) {
  const Variable w = Scalar(-INFINITY);
  ASSERT_OK(autograd::Adam({w}, {}).Step({TensorOf({}, {1})}));
  EXPECT_THAT(Values(w), ElementsAre(-INFINITY));
}

TEST(SpecialValuesTest, AdamTakesStridedWeightsAndGradients) {
  const Tensor all = TensorOf({2, 2}, {1, 2, 3, 4});
  autograd::Adam adam({Variable::Parameter(*all.Slice(1, 0, 1))},
                      {.learning_rate = 1});
  ASSERT_OK(adam.Step({*TensorOf({}, {-2e19}).Expand({2, 1})}));
  EXPECT_THAT(Values(all), ElementsAre(2, 2, 4, 4));
}

// Returns `value` rounded to float32.
double ToFloat(double value) { return static_cast<float>(value); }

// Returns coefficient * value, where a zero coefficient removes the term.
double TermOf(double coefficient, double value) {
  return coefficient == 0 ? 0 : coefficient * value;
}

// Draws float32 operands, and compares results with reference formulas.
class RandomSpecialValuesTest : public ::testing::Test {
 protected:
  using Formula = std::function<double(const Doubles&)>;

  // Returns float32 values of either sign. Half are special, a quarter are
  // below 4, and a quarter have any exponent.
  Doubles Draw(int count) {
    const std::vector<float> special = {
        0,   FLT_TRUE_MIN, 1e-39, FLT_MIN, 1e-30,   1e-20,    1,  41,
        100, 2e19,         1e30,  2e38,    FLT_MAX, INFINITY, NAN};
    Doubles values(count);
    for (double& value : values) {
      const double fraction = random_() * 0x1p-32;
      const int exponent = static_cast<int>(random_() % 276) - 148;
      const uint32_t kind = random_() % 4;
      value = kind < 2
                  ? special[random_() % special.size()]
                  : ToFloat(std::ldexp(fraction, kind == 2 ? 2 : exponent));
      if (random_() % 2 == 0) value = -value;
    }
    return values;
  }

  // Expects `actual` to be formula(arguments) to within 4 ulp of float32, plus
  // what the formula makes of an error of 2 ulp in each argument. NaN and
  // infinities must match. Only the first mismatch of each `what` is reported.
  void Check(const std::string& what, double actual, const Formula& formula,
             const Doubles& arguments) {
    const double expected = formula(arguments);
    bool matches =
        actual == expected || (std::isnan(actual) && std::isnan(expected));
    if (!matches && std::isfinite(expected)) {
      // All values that overflow float32 count as equal.
      const auto cap = [](double x) {
        return std::clamp(x, -0x1p128, 0x1p128);
      };
      double tolerance =
          4 * (std::abs(cap(expected)) * FLT_EPSILON + FLT_TRUE_MIN);
      for (size_t i = 0; i < arguments.size(); ++i) {
        Doubles moved = arguments;
        moved[i] *= 1 - 2 * FLT_EPSILON;
        const double change = std::abs(cap(formula(moved)) - cap(expected));
        if (!std::isnan(change)) tolerance += change;
      }
      matches = std::abs(cap(actual) - cap(expected)) <= tolerance;
    }
    if (!matches) Report(what, actual, expected, arguments);
  }

  void Report(const std::string& what, double actual, double expected,
              const Doubles& arguments) {
    if (std::ranges::count(reported_, what) > 0) return;
    reported_.push_back(what);
    ADD_FAILURE() << absl::StrFormat("%s at (%s) is %.9g, and should be %.9g",
                                     what, absl::StrJoin(arguments, ", "),
                                     actual, expected);
  }

  // One element of an elementwise operation: its operands, its result, and the
  // result's gradient.
  struct Point {
    double a, b, y, g;
  };
  using PointFormula = std::function<double(Point)>;

  // Checks the value of `operation`, with the sign of a zero, and the gradient
  // of each operand that has a formula in `gradients`.
  void CheckElementwise(
      const std::string& name,
      const std::function<Variable(const Variable&, const Variable&)>&
          operation,
      const PointFormula& value, const std::vector<PointFormula>& gradients) {
    constexpr int kCount = 1003;  // Ends in a partial vector.
    const Doubles a = Draw(kCount);
    const Doubles b = Draw(kCount);
    const Doubles g = Draw(kCount);
    const Variables operands = {FloatParameter(a), FloatParameter(b)};
    const Variable result = operation(operands[0], operands[1]);
    const Doubles y = Values(result);
    const auto check = [&](const std::string& what, const Doubles& actual,
                           const PointFormula& formula) {
      const Formula of_arguments = [&](const Doubles& x) {
        return formula({x[0], x[1], x[2], x[3]});
      };
      for (int i = 0; i < kCount; ++i) {
        Check(what, actual[i], of_arguments, {a[i], b[i], y[i], g[i]});
      }
    };
    check(name, y, value);
    for (int i = 0; i < kCount; ++i) {
      const double expected = value({a[i], b[i], 0, 0});
      if (expected == 0 && std::signbit(expected) != std::signbit(y[i])) {
        Report("the sign of " + name, y[i], expected, {a[i], b[i]});
      }
    }
    for (const bool create_graph : {false, true}) {
      ASSERT_OK_AND_ASSIGN(
          const Variables actual,
          autograd::Gradients(
              {{result, FloatParameter(g)}},
              absl::MakeSpan(operands).first(gradients.size()),
              {.keep_graph = true, .create_graph = create_graph}));
      for (size_t i = 0; i < gradients.size(); ++i) {
        check(absl::StrFormat("gradient %d of %s", i, name), Values(actual[i]),
              gradients[i]);
      }
    }
  }

  void CheckUnary(const std::string& name,
                  const std::function<Variable(const Variable&)>& operation,
                  const PointFormula& value, const PointFormula& gradient) {
    CheckElementwise(
        name, [&](const Variable& a, const Variable&) { return operation(a); },
        value, {gradient});
  }

  // Checks `actual` against the product of two square matrices.
  void CheckProduct(const std::string& what, const Doubles& actual,
                    const Variable& left, const Variable& right) {
    const Doubles a = Values(left);
    const Doubles b = Values(right);
    const int64_t size = left.shape()[0];
    const auto dot = [](const Doubles& x) {
      double sum = 0;
      for (size_t k = 0; k < x.size(); k += 2) sum += x[k] * x[k + 1];
      return sum;
    };
    for (int64_t i = 0; i < size * size; ++i) {
      Doubles factors;
      double bound = 0;
      for (int64_t k = 0; k < size; ++k) {
        factors.push_back(a[i / size * size + k]);
        factors.push_back(b[k * size + i % size]);
        const double product = factors[2 * k] * factors[2 * k + 1];
        if (std::isfinite(product)) bound += std::abs(product);
      }
      // As in PyTorch, the partial sums are float32, and may overflow.
      if (bound < FLT_MAX) Check(what, actual[i], dot, factors);
    }
  }

  std::mt19937 random_{1};
  std::vector<std::string> reported_;
};

TEST_F(RandomSpecialValuesTest, Arithmetic) {
  const auto passed_on = [](Point p) { return p.g; };
  const auto negated = [](Point p) { return -p.g; };
  CheckElementwise("a + b", std::plus(), [](Point p) { return p.a + p.b; },
                   {passed_on, passed_on});
  CheckElementwise("a - b", std::minus(), [](Point p) { return p.a - p.b; },
                   {passed_on, negated});
  CheckElementwise(
      "a * b", std::multiplies(), [](Point p) { return p.a * p.b; },
      {[](Point p) { return p.g * p.b; }, [](Point p) { return p.g * p.a; }});
  CheckElementwise("a / b", std::divides(), [](Point p) { return p.a / p.b; },
                   {[](Point p) { return p.g / p.b; },
                    [](Point p) { return -p.g * p.a / (p.b * p.b); }});
  CheckUnary("-a", std::negate(), [](Point p) { return -p.a; }, negated);

  for (const double n : Doubles{0, -0.0, 1e-60, -1e-46, 1e-39F, 0.1, -41, 3e38,
                                4e38, -1e60, INFINITY, NAN}) {
    SCOPED_TRACE(n);
    CheckUnary(
        "a + n", [=](const Variable& a) { return a + n; },
        [=](Point p) { return p.a + n; }, passed_on);
    CheckUnary(
        "a - n", [=](const Variable& a) { return a - n; },
        [=](Point p) { return p.a - n; }, passed_on);
    CheckUnary(
        "n - a", [=](const Variable& a) { return n - a; },
        [=](Point p) { return n - p.a; }, negated);
    CheckUnary(
        "a * n", [=](const Variable& a) { return a * n; },
        [=](Point p) { return p.a * n; }, [=](Point p) { return p.g * n; });
    CheckUnary(
        "a / n", [=](const Variable& a) { return a / n; },
        [=](Point p) { return p.a / n; }, [=](Point p) { return p.g / n; });
    CheckUnary(
        "n / a", [=](const Variable& a) { return n / a; },
        [=](Point p) { return n / p.a; },
        [=](Point p) { return -p.g * n / (p.a * p.a); });
  }
}

// As in PyTorch, the gradients of Exp, Sigmoid and Tanh are functions of the
// rounded result.
TEST_F(RandomSpecialValuesTest, Functions) {
  CheckUnary(
      "Exp", autograd::Exp, [](Point p) { return std::exp(p.a); },
      [](Point p) { return p.g * p.y; });
  CheckUnary(
      "Log", autograd::Log, [](Point p) { return std::log(p.a); },
      [](Point p) { return p.g / p.a; });
  CheckUnary(
      "Sqrt", autograd::Sqrt, [](Point p) { return std::sqrt(p.a); },
      [](Point p) { return p.g / (2 * std::sqrt(p.a)); });
  CheckUnary(
      "Relu", autograd::Relu, [](Point p) { return p.a <= 0 ? 0 : p.a; },
      [](Point p) { return p.a <= 0 ? 0 : p.g; });
  CheckUnary(
      "Tanh", autograd::Tanh, [](Point p) { return std::tanh(p.a); },
      [](Point p) { return p.g * (1 - p.y * p.y); });

  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const auto cdf = [](double x) { return std::erfc(-x / std::sqrt(2)) / 2; };
  // Makes an infinity finite, so that a formula gives its limit there.
  const auto finite = [](double x) { return std::clamp(x, -1e100, 1e100); };
  CheckUnary(
      "Sigmoid", autograd::Sigmoid, [=](Point p) { return sigmoid(p.a); },
      [](Point p) { return p.g * p.y * (1 - p.y); });
  CheckUnary(
      "Silu", autograd::Silu,
      [=](Point p) { return std::max(p.a, -1e100) * sigmoid(p.a); },
      [=](Point p) {
        return p.g * (sigmoid(p.a) * (1 + finite(p.a) * sigmoid(-p.a)));
      });
  CheckUnary(
      "Gelu", autograd::Gelu,
      [=](Point p) { return std::max(p.a, -1e100) * cdf(p.a); },
      [=](Point p) {
        return p.g * (cdf(p.a) + finite(p.a) * std::exp(-p.a * p.a / 2) /
                                     std::sqrt(2 * std::numbers::pi));
      });

  // PyTorch takes square roots, which differ from std::pow at -0 and -infinity.
  const auto power = [](double x, double n) {
    return std::abs(n) == 0.5 ? std::pow(std::sqrt(x), 2 * n) : std::pow(x, n);
  };
  for (const double n :
       Doubles{0, 1, 2, 3, -1, -2, 0.5, -0.5, 0.25, 1e-50, 16777217}) {
    CheckUnary(
        absl::StrFormat("Pow(a, %g)", n),
        [=](const Variable& a) { return Pow(a, n); },
        [=](Point p) { return power(p.a, n); },
        [=](Point p) { return TermOf(n, p.g * power(p.a, n - 1)); });
  }
}

TEST_F(RandomSpecialValuesTest, SumsAndLookups) {
  const auto sum = [](const Doubles& x) { return x[0] + x[1] + x[2]; };
  const auto mean = [&](const Doubles& x) { return sum(x) / 3; };
  for (int trial = 0; trial < 500; ++trial) {
    const Doubles x = Draw(6);
    const Doubles g = Draw(2);
    // The sums run along the rows or down the columns, by turns.
    const int dim = trial % 2;
    const Variable matrix = FloatParameter(x, {3 - dim, 2 + dim});
    const Doubles first =
        dim == 0 ? Doubles{x[0], x[2], x[4]} : Doubles{x[0], x[1], x[2]};
    Check("Sum", Values(Sum(matrix, {dim}))[0], sum, first);
    const Variable means = Mean(matrix, {dim});
    Check("Mean", Values(means)[0], mean, first);
    ASSERT_OK(Backward({{means, FloatParameter(g)}}));
    Check("the gradient of Mean", Grad(matrix)[0], mean, {g[0], 0, 0});

    // These operations only move x[1] to the front, and g[0] back.
    const Variable table = FloatParameter(x, {3, 2});
    const Variable rows = Embedding(table, TensorOf<int64_t>({2}, {0, 2}));
    const Variable joined =
        autograd::Concatenate({Transpose(rows), CopyTo(table, {})}, 0);
    const Variable moved =
        Expand(Slice(Reshape(joined, {-1}), 0, 2, 4), {1, 2});
    Check("moving", Values(moved)[0], sum, {x[1], 0, 0});
    ASSERT_OK(Backward({{moved, FloatParameter(g, {1, 2})}}));
    Check("moving back", Grad(table)[1], sum, {g[0], 0, 0});
    Check("an unused element", Grad(table)[2], sum, {0, 0, 0});
  }
}

TEST_F(RandomSpecialValuesTest, SoftmaxAndCrossEntropy) {
  // The formulas are for the first of three elements. Those of the gradients
  // take the three probabilities, and then their gradients.
  const auto log_softmax = [](const Doubles& x) {
    const double top = std::max({x[0], x[1], x[2]});
    return x[0] - top -
           std::log(std::exp(x[0] - top) + std::exp(x[1] - top) +
                    std::exp(x[2] - top));
  };
  const Formula softmax = [&](const Doubles& x) {
    return std::exp(log_softmax(x));
  };
  const Formula softmax_gradient = [](const Doubles& x) {
    return x[0] * (x[3] - (x[0] * x[3] + x[1] * x[4] + x[2] * x[5]));
  };
  const Formula log_softmax_gradient = [](const Doubles& x) {
    return x[3] - x[0] * (x[3] + x[4] + x[5]);
  };
  for (int trial = 0; trial < 500; ++trial) {
    const Doubles x = Draw(3);
    // As in PyTorch, the sum of the gradients must fit in float32.
    Doubles g = Draw(3);
    for (double& each : g) each = ToFloat(each / 4);
    for (const bool takes_log : {false, true}) {
      const std::string name = takes_log ? "LogSoftmax" : "Softmax";
      const Variable row = FloatParameter(x);
      const Variable result = takes_log ? LogSoftmax(row) : Softmax(row);
      Doubles y = Values(result);
      Check(name, y[0], takes_log ? log_softmax : softmax, x);
      if (takes_log) y[0] = ToFloat(std::exp(y[0]));
      ASSERT_OK(Backward({{result, FloatParameter(g)}}));
      Check("the gradient of " + name, Grad(row)[0],
            takes_log ? log_softmax_gradient : softmax_gradient,
            {y[0], y[1], y[2], g[0], g[1], g[2]});
    }

    Doubles two_rows = Draw(3);
    two_rows.insert(two_rows.end(), {x[1], x[0], x[2]});
    const Variable logits = FloatParameter(two_rows, {2, 3});
    const Variable loss =
        CrossEntropy(logits, TensorOf<int64_t>({2}, {-1, 0}), -1);
    Check("CrossEntropy", -Values(loss)[0], log_softmax, {x[1], x[0], x[2]});
    ASSERT_OK(Backward(loss));
    Check("the gradient of CrossEntropy", Grad(logits)[4], softmax, x);
    if (Grad(logits)[0] != 0) {
      Report("an ignored gradient", Grad(logits)[0], 0, two_rows);
    }
  }
}

TEST_F(RandomSpecialValuesTest, MatMul) {
  for (int trial = 0; trial < 300; ++trial) {
    const int size = 1 + trial % 3;
    const Variable a = FloatParameter(Draw(size * size), {size, size});
    const Variable b = FloatParameter(Draw(size * size), {size, size});
    const Variable g = FloatParameter(Draw(size * size), {size, size});
    const Variable product = autograd::MatMul(a, b);
    CheckProduct("MatMul", Values(product), a, b);
    ASSERT_OK(Backward({{product, g}}));
    CheckProduct("gradient 0 of MatMul", Grad(a), g, Transpose(b));
    CheckProduct("gradient 1 of MatMul", Grad(b), Transpose(a), g);
  }
}

// Each step is checked from the weights and state that the last one left.
TEST_F(RandomSpecialValuesTest, Sgd) {
  constexpr int kCount = 1003;
  for (const autograd::SgdOptions& options :
       std::vector<autograd::SgdOptions>{{0.1},
                                         {0},
                                         {1e-50},
                                         {1.5},
                                         {0.1, 0.9, 0.01},
                                         {0.1, 1e-50, 1e-50},
                                         {0.1, 0.9, 0, true},
                                         {1.5, 0.5, 0, true}}) {
    const std::string name = absl::StrFormat(
        "Sgd{%g, %g, %g, %d}", options.learning_rate, options.momentum,
        options.weight_decay, options.nesterov);
    // The formulas take the weight, the gradient and the velocity: the old
    // velocity for the first, and the new one for the second.
    const Formula new_velocity = [&](const Doubles& x) {
      // As in PyTorch, the gradient with its decay must fit in float32.
      return options.momentum * x[2] +
             ToFloat(x[1] + TermOf(options.weight_decay, x[0]));
    };
    const Formula new_weight = [&](const Doubles& x) {
      const double direction = options.nesterov ? x[1] + options.momentum * x[2]
                               : options.momentum != 0 ? x[2]
                                                       : x[1];
      return x[0] - TermOf(options.learning_rate, direction);
    };
    const Variable weights = FloatParameter(Draw(kCount));
    autograd::Sgd sgd({weights}, options);
    ASSERT_OK_AND_ASSIGN(const std::vector<Tensor> state, sgd.state());
    const auto velocities = [&] {
      return state.empty() ? Doubles(kCount) : Values(state[0]);
    };
    for (int step = 1; step <= 3; ++step) {
      const Doubles w = Values(weights);
      const Doubles g = Draw(kCount);
      const Doubles v = velocities();
      ASSERT_OK(sgd.Step({FloatParameter(g).value()}));
      const Doubles next_w = Values(weights);
      const Doubles next_v = velocities();
      for (int i = 0; i < kCount; ++i) {
        Check(name, next_w[i], new_weight, {w[i], g[i], next_v[i]});
        if (state.empty()) continue;
        Check("the velocity of " + name, next_v[i], new_velocity,
              {w[i], g[i], v[i]});
      }
    }
  }
}

TEST_F(RandomSpecialValuesTest, Adam) {
  constexpr int kCount = 503;
  const std::vector<autograd::AdamOptions> cases = {
      {},
      {.learning_rate = 0},
      {.beta1 = 0, .beta2 = 0},
      {.epsilon = 1e-50},
      {.weight_decay = 0.1},
      {.weight_decay = 0.1, .decouple_weight_decay = true}};
  for (size_t index = 0; index < cases.size(); ++index) {
    const autograd::AdamOptions& options = cases[index];
    const std::string name = absl::StrFormat("Adam case %d", index);
    const double decay = options.weight_decay;
    const bool is_decoupled = options.decouple_weight_decay;
    int step = 0;
    // The formulas take the weight, the gradient and the two old averages.
    const auto gradient = [&](const Doubles& x) {
      return is_decoupled ? x[1] : x[1] + TermOf(decay, x[0]);
    };
    const Formula new_mean = [&](const Doubles& x) {
      return TermOf(options.beta1, x[2]) + (1 - options.beta1) * gradient(x);
    };
    const Formula new_square = [&](const Doubles& x) {
      return TermOf(options.beta2, x[3]) +
             (1 - options.beta2) * std::pow(gradient(x), 2);
    };
    const Formula new_weight = [&](const Doubles& x) {
      const double mean = new_mean(x) / (1 - std::pow(options.beta1, step));
      const double square = new_square(x) / (1 - std::pow(options.beta2, step));
      return x[0] * (is_decoupled ? 1 - options.learning_rate * decay : 1) -
             TermOf(options.learning_rate,
                    mean / (std::sqrt(square) + options.epsilon));
    };
    const Variable weights = FloatParameter(Draw(kCount));
    autograd::Adam adam({weights}, options);
    ASSERT_OK_AND_ASSIGN(const std::vector<Tensor> state, adam.state());
    const auto read = [&] {
      return std::vector{Values(weights), Values(state[0]), Values(state[1])};
    };
    for (step = 1; step <= 3; ++step) {
      const Doubles g = Draw(kCount);
      const std::vector<Doubles> before = read();
      ASSERT_OK(adam.Step({FloatParameter(g).value()}));
      const std::vector<Doubles> after = read();
      EXPECT_THAT(Values(state[2]), ElementsAre(step));
      for (int i = 0; i < kCount; ++i) {
        const Doubles x = {before[0][i], g[i], before[1][i], before[2][i]};
        Check(name, after[0][i], new_weight, x);
        Check("the mean of " + name, after[1][i], new_mean, x);
        Check("the square of " + name, after[2][i], new_square, x);
      }
    }
  }
}

}  // namespace
}  // namespace tandem::test
