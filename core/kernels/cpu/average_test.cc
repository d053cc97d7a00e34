// Tests averages whose sums overflow, on every instruction set. The conformance
// suite has more values; this file varies their positions in the arrays.

#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "gmock/gmock.h"
#include "hwy/targets.h"
#include "tandem/core/kernels/reduce.h"

namespace tandem::kernels {
namespace {

class AverageTest : public ::testing::TestWithParam<int64_t> {
 protected:
  AverageTest() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~AverageTest() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(
    Targets, AverageTest,
    ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
    [](const auto& target) { return hwy::TargetName(target.param); });

// Returns the average of `arrays`, which it computes in place in all of them.
template <typename T>
std::vector<T> AverageArrays(std::vector<std::vector<T>> arrays) {
  std::vector<void*> pointers;
  pointers.reserve(arrays.size());
  for (std::vector<T>& array : arrays) pointers.push_back(array.data());
  Reduce(DTypeOf<T>(), ReduceOp::kAverage, {pointers.data(), pointers.size()},
         pointers, arrays[0].size());
  return arrays.back();
}

// Returns the average of single elements.
template <typename T>
T AverageValues(const std::vector<T>& values) {
  std::vector<std::vector<T>> arrays;
  arrays.reserve(values.size());
  for (const T value : values) arrays.push_back({value});
  return AverageArrays(arrays)[0];
}

// Puts `big` at one position after another of random arrays. Checks that it is
// the average there, and that every other element keeps its bits.
template <typename T>
void CheckEveryPosition(int inputs, double big) {
  std::mt19937 random(inputs);
  std::vector<std::vector<T>> arrays(inputs, std::vector<T>(777));
  for (std::vector<T>& array : arrays) {
    for (T& value : array) {
      value = ValueOf<T>(std::normal_distribution<double>()(random));
    }
  }
  const std::vector<T> ordinary = AverageArrays(arrays);
  for (size_t position = 0; position < ordinary.size(); position += 8) {
    std::vector<std::vector<T>> changed = arrays;
    std::vector<T> expected = ordinary;
    expected[position] = ValueOf<T>(big);
    for (std::vector<T>& array : changed) array[position] = expected[position];
    ASSERT_EQ(std::memcmp(AverageArrays(changed).data(), expected.data(),
                          expected.size() * sizeof(T)),
              0)
        << NameOf(DTypeOf<T>()) << ", " << inputs << " inputs, at " << position;
  }
}

TEST_P(AverageTest, AnOverflowingSumChangesNoOtherElement) {
  for (const int inputs : {2, 3}) {
    CheckEveryPosition<float>(inputs, 0x1.4p127);
    CheckEveryPosition<double>(inputs, -0x1.4p1023);
    CheckEveryPosition<BFloat16>(inputs, 0x1.4p127);
    CheckEveryPosition<Float16>(inputs, 65504);
  }
}

TEST_P(AverageTest, RoundingNeverTakesTheLargestValueToInfinity) {
  constexpr float kMax = std::numeric_limits<float>::max();
  for (int inputs = 1; inputs <= 130; ++inputs) {
    EXPECT_THAT(AverageValues(std::vector(inputs, kMax)),
                ::testing::AllOf(::testing::Le(kMax),
                                 ::testing::Ge(std::nextafter(kMax, 0.0F))))
        << inputs;
  }
}

TEST_P(AverageTest, LargeValuesCancel) {
  EXPECT_EQ(AverageValues<float>({3e38F, 3e38F, -3e38F, -3e38F, 5}), 1);
}

TEST_P(AverageTest, NegativeZeroKeepsItsSign) {
  const std::vector<float> zeros(100, -0.0F);
  for (const float zero : AverageArrays<float>({zeros, zeros})) {
    EXPECT_TRUE(std::signbit(zero));
  }
}

TEST_P(AverageTest, IntegersAreExact) {
  constexpr int64_t kMin = std::numeric_limits<int64_t>::min();
  constexpr uint64_t kMax = std::numeric_limits<uint64_t>::max();
  EXPECT_EQ(AverageValues<int64_t>({kMin, kMin, kMin + 1}), kMin + 1);
  EXPECT_EQ(AverageValues<uint64_t>({kMax, kMax, kMax - 1}), kMax - 1);
  EXPECT_EQ(AverageValues(std::vector<int8_t>(300, -128)), -128);
}

}  // namespace
}  // namespace tandem::kernels
