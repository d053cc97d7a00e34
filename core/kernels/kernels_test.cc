// Tests the CPU kernels against plain loops, on every instruction set.

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "gmock/gmock.h"
#include "hwy/targets.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/kernels/reduce.h"

namespace tandem::kernels {
namespace {

using ::testing::ElementsAre;
using ::testing::IsNan;

// Runs each test once for each instruction set that this machine has.
class KernelTest : public ::testing::TestWithParam<int64_t> {
 protected:
  KernelTest() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~KernelTest() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(
    Targets, KernelTest,
    ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
    [](const auto& target) { return hwy::TargetName(target.param); });

// Converts `value` to any element type, Float16 and BFloat16 included.
template <typename T>
T FromInt(int value) {
  if constexpr (std::is_class_v<T>) {
    return T::FromFloat(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

// Returns the reduction of `values`. They are small integers, so every element
// type gives exactly this result.
int SerialReduce(ReduceOp op, const std::vector<int>& values) {
  int result = values[0];
  for (size_t i = 1; i < values.size(); ++i) {
    const int x = values[i];
    const std::array<int, 8> by_op = {
        result + x,          result + x, result * x, std::min(result, x),
        std::max(result, x), result & x, result | x, result ^ x};
    result = by_op[static_cast<int>(op)];
  }
  return op == ReduceOp::kAverage ? result / static_cast<int>(values.size())
                                  : result;
}

// Reduces the first `count` elements of `ranks` random buffers in place. Checks
// that every buffer then holds the result of SerialReduce, and that the
// elements after those are still zero.
template <typename T>
void CheckAgainstReference(ReduceOp op, int ranks, size_t count) {
  std::mt19937 random(ranks);
  const bool has_sign = std::is_signed_v<T> || std::is_class_v<T>;
  const int max_value = std::is_same_v<T, bool> ? 1 : 5;
  std::uniform_int_distribution<int> draw(has_sign ? -max_value : 0, max_value);
  std::vector<std::array<T, 700>> buffers(ranks);
  std::array<T, 700> expected = {};
  for (size_t i = 0; i < count; ++i) {
    std::vector<int> column(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      // Multiples of `ranks` have a whole average.
      column[rank] = draw(random) * (op == ReduceOp::kAverage ? ranks : 1);
      buffers[rank][i] = FromInt<T>(column[rank]);
    }
    expected[i] = FromInt<T>(SerialReduce(op, column));
  }
  std::vector<void*> pointers;
  pointers.reserve(ranks);
  for (auto& buffer : buffers) pointers.push_back(buffer.data());
  Reduce(DTypeOf<T>(), op, {pointers.data(), pointers.size()}, pointers, count);
  for (const auto& buffer : buffers) {
    for (size_t i = 0; i < buffer.size(); ++i) {
      if constexpr (std::is_class_v<T>) {
        ASSERT_EQ(buffer[i].ToFloat(), expected[i].ToFloat()) << i;
      } else {
        ASSERT_EQ(buffer[i], expected[i]) << i;
      }
    }
  }
}

TEST_P(KernelTest, EveryTypeAndReductionMatchesASerialLoop) {
  for (int type = 0; IsValid(static_cast<DType>(type)); ++type) {
    for (int code = 0; code <= static_cast<int>(ReduceOp::kBitXor); ++code) {
      const auto dtype = static_cast<DType>(type);
      const auto op = static_cast<ReduceOp>(code);
      if (!IsDefinedFor(op, dtype)) continue;
      SCOPED_TRACE(::testing::Message()
                   << NameOf(op) << " of " << NameOf(dtype));
      VisitDType(dtype, [op]<typename T>(std::type_identity<T>) {
        for (const int ranks : {1, 2, 3}) {
          // 643 elements span more than one block, and end in a partial vector.
          for (const size_t count : {0, 1, 643}) {
            CheckAgainstReference<T>(op, ranks, count);
          }
        }
      });
    }
  }
}

TEST_P(KernelTest, MinAndMaxPropagateNanFromEitherSide) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    std::vector<float> a(33, 1);
    std::vector<float> b(33, 1);
    a[0] = b[1] = a[32] = nan;
    Reduce(DType::kFloat32, op, {a.data(), b.data()},
           {static_cast<void*>(a.data())}, a.size());
    EXPECT_THAT((std::array{a[0], a[1], a[2], a[32]}),
                ElementsAre(IsNan(), IsNan(), 1, IsNan()));
  }
}

TEST_P(KernelTest, HalfSumsAccumulateInFloat) {
  // In bfloat16, 256 + 1 is 256.
  BFloat16 total = BFloat16::FromFloat(256);
  const BFloat16 one = BFloat16::FromFloat(1);
  Reduce(DType::kBFloat16, ReduceOp::kSum, {&total, &one, &one},
         {static_cast<void*>(&total)}, 1);
  EXPECT_EQ(total.ToFloat(), 258);
}

TEST_P(KernelTest, SignedSumsWrap) {
  int32_t total = std::numeric_limits<int32_t>::max();
  const int32_t one = 1;
  Reduce(DType::kInt32, ReduceOp::kSum, {&total, &one},
         {static_cast<void*>(&total)}, 1);
  EXPECT_EQ(total, std::numeric_limits<int32_t>::min());
}

TEST_P(KernelTest, LinearAndGateCoverTheTailAndNoMore) {
  std::vector<float> x(40);
  for (int i = 0; i < 40; ++i) x[i] = static_cast<float>(i % 2 == 0 ? i : -i);
  std::vector<float> sums(40, 1);
  std::vector<float> gated(40, 1);
  Linear(0.5F, x.data(), 1.0F, sums.data(), sums.data(), 37);
  Gate(x.data(), x.data(), gated.data(), 37);
  for (int i = 0; i < 40; ++i) {
    EXPECT_EQ(sums[i], i < 37 ? 1 + x[i] / 2 : 1);
    EXPECT_EQ(gated[i], i < 37 ? std::max(x[i], 0.0F) : 1);
  }
}

}  // namespace
}  // namespace tandem::kernels
