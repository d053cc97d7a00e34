#include "tandem/autograd/autograd.h"

#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::autograd {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::ElementsAre;

template <typename T = float>
Tensor Of(absl::Span<const int64_t> shape, const std::vector<T>& values) {
  return Tensor::Borrow(absl::MakeSpan(values)).Reshape(shape)->Clone().value();
}

template <typename T = float>
std::vector<T> Values(const Tensor& tensor) {
  const Tensor dense = tensor.Clone().value();
  return {dense.data<T>(), dense.data<T>() + dense.numel()};
}

using Function = std::function<Variable(const std::vector<Variable>&)>;

// Compares every gradient with a central difference.
template <typename T>
void CheckGradients(const std::vector<Dims>& shapes, const Function& function,
                    T step, T tolerance) {
  std::mt19937 random(3);
  std::vector<Variable> inputs;
  for (const Dims& shape : shapes) {
    const Tensor tensor = Tensor::Empty(shape, DTypeOf<T>()).value();
    for (int64_t i = 0; i < tensor.numel(); ++i) {
      tensor.data<T>()[i] = std::uniform_real_distribution<T>(-1, 1)(random);
    }
    inputs.push_back(Variable::Parameter(tensor));
  }
  ASSERT_OK(Backward(function(inputs)));
  for (const Variable& input : inputs) {
    ASSERT_EQ(input.grad().value().Describe(), input.value().Describe());
    const std::vector<T> gradient = Values<T>(*input.grad());
    for (size_t i = 0; i < gradient.size(); ++i) {
      T& element = input.value().data<T>()[i];
      const T original = element;
      const auto loss_at = [&](T value) {
        element = value;
        return *function(inputs).value().data<T>();
      };
      EXPECT_NEAR(
          gradient[i],
          (loss_at(original + step) - loss_at(original - step)) / (2 * step),
          tolerance);
      element = original;
    }
  }
}

TEST(GradientTest, BroadcastingArithmetic) {
  const Function function = [](const auto& x) {
    return Sum((x[0] * x[1] + x[2]) * (x[0] + x[3]) * x[0]);
  };
  CheckGradients<double>({{2, 3, 4}, {3, 1}, {4}, {}}, function, 1e-6, 1e-7);
  CheckGradients<double>({{2, 1}, {1, 3}, {2, 3}, {1}}, function, 1e-6, 1e-7);
}

TEST(GradientTest, ReluAndCrossEntropy) {
  const Tensor labels = Of<int64_t>({3}, {2, 0, 3});
  CheckGradients<double>(
      {{3, 4}, {}},
      [&](const auto& x) {
        return CrossEntropy(Relu(x[0]) + x[0], labels) * x[1];
      },
      1e-6, 1e-7);
}

TEST(GradientTest, MatMul) {
  // It is linear in each input, so a large step is exact.
  CheckGradients<float>(
      {{3, 5}, {5, 2}, {2, 4}, {3, 4}},
      [](const auto& x) {
        return Sum(MatMul(MatMul(x[0], x[1]), x[2]) * x[3]);
      },
      0.5, 1e-4);
  CheckGradients<float>(
      {{1, 3}, {3, 1}}, [](const auto& x) { return Sum(MatMul(x[0], x[1])); },
      0.5, 1e-4);
}

TEST(OperationTest, MatMulTakesAnyStrides) {
  const Tensor matrix = Of({2, 3}, {1, 2, 3, 4, 5, 6});
  const auto product = [](const absl::StatusOr<Tensor>& a,
                          const absl::StatusOr<Tensor>& b) {
    return Values(
        MatMul(Variable::Constant(*a), Variable::Constant(*b)).value());
  };
  EXPECT_THAT(product(matrix, matrix.Transpose(0, 1)),
              ElementsAre(14, 32, 32, 77));
  EXPECT_THAT(product(matrix.Slice(1, 1, 3), matrix.Slice(1, 0, 1)),
              ElementsAre(14, 29));
  EXPECT_THAT(product(Of({1}, {2}).Expand({1, 2}), matrix),
              ElementsAre(10, 14, 18));
  EXPECT_THAT(product(matrix.Slice(1, 0, 0), matrix.Slice(0, 0, 0)),
              ElementsAre(0, 0, 0, 0, 0, 0));
}

TEST(OperationTest, CrossEntropyStaysFiniteOnHugeLogits) {
  const Variable loss =
      CrossEntropy(Variable::Constant(Of({2, 2}, {1000, 0, 5, 5})),
                   Of<int64_t>({2}, {1, 0}));
  EXPECT_FLOAT_EQ(*loss.value().data<float>(), (1000 + std::log(2.0F)) / 2);
}

TEST(OperationTest, FirstErrorIsCarriedToBackward) {
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  const Variable pair = Variable::Parameter(Of({2}, {1, 2}));
  const Variable row = Variable::Parameter(Of({1, 3}, {1, 2, 3}));
  EXPECT_THAT(Backward(Sum(MatMul(row, Relu(pair + row)))),
              invalid("^Add: float32\\[2\\] and float32\\[1, 3\\]"));
  EXPECT_THAT(MatMul(row, row).status(),
              invalid("^MatMul: float32\\[1, 3\\] and"));
  EXPECT_THAT((pair * Variable::Constant(Of<double>({}, {1}))).status(),
              invalid("^Multiply: .*differ in type"));
  EXPECT_THAT(CrossEntropy(row, Of<int64_t>({1}, {3})).status(),
              invalid("row 0 is 3, and there are 3 classes"));
  EXPECT_THAT(CrossEntropy(row, Of<int64_t>({2}, {0, 0})).status(),
              invalid("must be int64\\[1\\]"));
  EXPECT_THAT(Variable::Parameter(Of<int>({1}, {1})).status(),
              invalid("int32\\[1\\] is neither"));
  EXPECT_THAT(Backward(pair), invalid("one element"));
  EXPECT_THAT(Backward(Variable::Constant(Of({}, {1}))),
              invalid("no parameter"));
  EXPECT_FALSE(pair.grad().has_value());
}

TEST(BackwardTest, GradientsAccumulateAndNeverAliasEachOther) {
  const Variable a = Variable::Parameter(Of({1}, {2}));
  const Variable b = Variable::Parameter(Of({1}, {3}));
  ASSERT_OK(Backward(a + b));
  ASSERT_OK(Backward(a * b));
  EXPECT_THAT(Values(*a.grad()), ElementsAre(4));
  EXPECT_THAT(Values(*b.grad()), ElementsAre(3));
}

TEST(BackwardTest, SecondPassNeedsTheGraphKept) {
  const Variable x = Variable::Parameter(Of({1}, {3}));
  const Variable square = x * x;
  ASSERT_OK(Backward(square, {.keep_graph = true}));
  ASSERT_OK(Backward(square));
  EXPECT_THAT(Backward(square), FailsWith(StatusCode::kFailedPrecondition,
                                          "Multiply.*keep_graph"));
  EXPECT_THAT(Values(*x.grad()), ElementsAre(12));
}

TEST(BackwardTest, MemoryComesFromTheOperandsAllocatorAndGoesBack) {
  ASSERT_OK_AND_ASSIGN(const auto allocator,
                       allocator::CachingAllocator::Create(Device::Cpu()));
  const Variable x = Variable::Parameter(
      Tensor::Zeros({100}, DType::kFloat32, allocator).value());
  const Variable loss = Sum(Relu(Variable::Constant(Of({}, {1})) + x));
  EXPECT_EQ(allocator.stats().live_bytes,
            400 + 400 + 4);  // x, ReLU's saved result and the loss.
  ASSERT_OK(Backward(loss));
  x.ClearGrad();
  EXPECT_EQ(allocator.stats().live_bytes, 400 + 4);
}

TEST(SgdTest, MovesOnlyParametersThatHaveAGradient) {
  const Variable used = Variable::Parameter(Of({2}, {1, 2}));
  const Variable unused = Variable::Parameter(Of({1}, {5}));
  Sgd sgd({used, unused}, {.learning_rate = 0.25});
  ASSERT_OK(Backward(Sum(used * used)));
  EXPECT_THAT(Sgd({used, used}, {}).Step(),
              FailsWith(StatusCode::kInvalidArgument, "0 and 1 are the same"));
  EXPECT_THAT(Sgd({used, used + used}, {}).Step(),
              FailsWith(StatusCode::kInvalidArgument, "variable 1"));
  EXPECT_THAT(Sgd({used}, {.learning_rate = NAN}).Step(),
              FailsWith(StatusCode::kInvalidArgument, "learning rate"));
  ASSERT_OK(sgd.Step());
  sgd.ClearGrads();
  ASSERT_OK(sgd.Step());
  EXPECT_THAT(Values(used.value()), ElementsAre(0.5, 1));
  EXPECT_THAT(Values(unused.value()), ElementsAre(5));
}

}  // namespace
}  // namespace tandem::autograd
