// Tests the neural-network kernels against formulas in double, on every
// instruction set. The rows have lengths that end in a partial vector.

#include <cfloat>
#include <cmath>
#include <numbers>
#include <vector>

#include "gmock/gmock.h"
#include "hwy/targets.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/kernels/nn/activations.h"
#include "tandem/core/kernels/nn/dropout.h"
#include "tandem/core/kernels/nn/normalization.h"
#include "tandem/core/kernels/nn/softmax.h"

namespace tandem::kernels {
namespace {

using Row = std::vector<float>;

class NnKernelTest : public ::testing::TestWithParam<int64_t> {
 protected:
  NnKernelTest() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~NnKernelTest() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(
    Targets, NnKernelTest,
    ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
    [](const auto& target) { return hwy::TargetName(target.param); });

// Returns `count` evenly spaced numbers from `low` on.
Row Ramp(size_t count, float low, float step) {
  Row row(count);
  for (size_t i = 0; i < count; ++i) row[i] = low + step * i;
  return row;
}

double WeightOf(Activation activation, double x) {
  if (activation == Activation::kGelu) {
    return std::erfc(-x / std::numbers::sqrt2) / 2;
  }
  if (activation == Activation::kGeluTanh) {
    x = 2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  }
  return 1 / (1 + std::exp(-x));
}

TEST_P(NnKernelTest, ActivationsKeepTheirRelativeAccuracyInTheTails) {
  const Row x = Ramp(1303, -90, 0.1F);
  const Row ones(x.size(), 1);
  Row y(x.size());
  Row slope(x.size());
  for (const Activation kind :
       {Activation::kGelu, Activation::kGeluTanh, Activation::kSilu}) {
    Activate(kind, x.data(), y.data(), x.size());
    ActivateBackward(kind, x.data(), ones.data(), slope.data(), x.size());
    const auto exact = [&](double v) { return v * WeightOf(kind, v); };
    for (size_t i = 0; i < x.size(); ++i) {
      // Rounding the exponent costs an error in proportion to its size.
      const double weight = WeightOf(kind, x[i]) + FLT_MIN;
      const double tolerance =
          FLT_EPSILON * (4 - 2 * std::log(weight)) * weight;
      const double derivative =
          (exact(x[i] + 1e-6) - exact(x[i] - 1e-6)) / 2e-6;
      ASSERT_NEAR(y[i], exact(x[i]), tolerance * std::abs(x[i]) + FLT_TRUE_MIN)
          << x[i];
      ASSERT_NEAR(slope[i], derivative,
                  tolerance * (1 + std::abs(derivative) / weight))
          << x[i];
    }

    const Row special = {-INFINITY, INFINITY, NAN, -FLT_MAX, FLT_MAX};
    Row out(special.size());
    Activate(kind, special.data(), out.data(), out.size());
    EXPECT_THAT(
        out, testing::ElementsAre(0, INFINITY, testing::IsNan(), 0, FLT_MAX));
    ActivateBackward(kind, special.data(), ones.data(), out.data(), out.size());
    EXPECT_THAT(out, testing::ElementsAre(0, 1, testing::IsNan(), 0, 1));
  }
}

TEST_P(NnKernelTest, SoftmaxOfALongRowWithALargeOffset) {
  Row x = Ramp(50257, 1000, -0.002F);
  x[5] = -INFINITY;
  double sum = 0;
  for (const double each : x) sum += std::exp(each - 1000);
  const SoftmaxNormalizer normalizer =
      FindSoftmaxNormalizer(x.data(), x.size());
  EXPECT_NEAR(normalizer.LogProbability(x[0]), -std::log(sum), 1e-6);
  Row exact(x.size());
  ApplySoftmax(x.data(), normalizer, 2, exact.data(), x.size());
  Row flushed = x;
  EXPECT_FLOAT_EQ(SoftmaxInPlace(flushed.data(), 2, x.size()).sum,
                  normalizer.sum);
  for (size_t i = 0; i < x.size(); i += 5) {
    const double expected = 2 * std::exp(x[i] - 1000.0) / sum;
    ASSERT_NEAR(exact[i], expected, expected * 2e-6 + FLT_TRUE_MIN) << i;
    ASSERT_NEAR(flushed[i], x[i] < 940 ? 0 : expected, expected * 2e-6) << i;
    ASSERT_NE(std::fpclassify(flushed[i]), FP_SUBNORMAL);
  }
}

TEST_P(NnKernelTest, SoftmaxSpreadsANanFromAnyPlace) {
  for (size_t place = 0; place < 19; ++place) {
    Row x(19, 1);
    x[place] = NAN;
    SoftmaxInPlace(x.data(), 1, x.size());
    EXPECT_THAT(x, testing::Each(testing::IsNan())) << place;
  }
}

TEST_P(NnKernelTest, NormalizesARowWhoseMeanIsFarFromZero) {
  const Row x = Ramp(21, 9990, 1);
  const Row weight(x.size(), 2);
  Row y(x.size());
  Normalize({x.size(), /*subtracts_mean=*/true, 0, weight.data(), nullptr},
            x.data(), y.data());
  const float step = 2 / std::sqrt(770.0F / 21);
  EXPECT_THAT(y, testing::Pointwise(testing::FloatNear(1e-6),
                                    Ramp(21, -10 * step, step)));
}

TEST_P(NnKernelTest, ADropoutMaskIsTheSameEverywhere) {
  // SplitMix64's first number for the seed 0.
  EXPECT_EQ(RandomBits(0, 0), 0xE220A8397B1DCDAF);
  Row x(37, 3);
  DropoutMask{.probability = 0.25, .key = 7}.Apply(100, x.data(), x.data(),
                                                   x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    EXPECT_EQ(x[i], RandomBits(7, 100 + i) >> 62 == 0 ? 0 : 4) << i;
  }
}

// Replicas on different machines must stay identical.
TEST_P(NnKernelTest, AnOptimizersKernelsGiveTheSameBitsEverywhere) {
  const auto run = [] {
    const Row grad = Ramp(101, -1, 0.0371F);
    Row mean = Ramp(101, 0.3F, -0.007F);
    Row square = Ramp(101, 0.1F, 0.013F);
    Row value = Ramp(101, -2, 0.041F);
    AdamStepInFloat({0, 0.9, 0.999, 0.99, 0.1, 3, 1e-8}, grad.data(),
                    mean.data(), square.data(), value.data(), value.size());
    return std::pair(value, SumOfSquares(value.data(), value.size()));
  };
  const auto on_this_target = run();
  hwy::SetSupportedTargetsForTest(HWY_STATIC_TARGET);
  EXPECT_EQ(on_this_target, run());
}

}  // namespace
}  // namespace tandem::kernels
