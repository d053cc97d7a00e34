// Tests Combine with terms that share memory with its output.
// tests/devices/conformance tests its arithmetic on every device.

#include "tandem/core/kernels/combine.h"

#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem::kernels {
namespace {

class CombineTest : public ::testing::Test {
 protected:
  std::vector<float> values_ = {1, 2, 3, 4};
  const Tensor flat_ = Tensor::Borrow(absl::MakeSpan(values_));
  const Tensor matrix_ = flat_.Reshape({2, 2}).value();
};

TEST_F(CombineTest, ATermMayBeTheOutputOrInterleaveWithIt) {
  const Tensor left = matrix_.Slice(1, 0, 1).value();
  const Tensor right = matrix_.Slice(1, 1, 2).value();
  ASSERT_OK(Combine(left, {{10, left}, {1, right}}, 0, Stream()));
  EXPECT_THAT(values_, ::testing::ElementsAre(12, 2, 34, 4));
}

TEST_F(CombineTest, AnyOtherOverlapIsRefused) {
  const auto invalid = [](const char* pattern) {
    return test::FailsWith(absl::StatusCode::kInvalidArgument, pattern);
  };
  EXPECT_THAT(
      Combine(matrix_, {{1, matrix_}, {1, *matrix_.Transpose(0, 1)}}, 0, {}),
      invalid("^Combine: term 1, float32\\[2, 2\\] with strides \\[1, 2\\], "
              "overlaps the output, float32\\[2, 2\\]"));
  EXPECT_THAT(
      Combine(*flat_.Slice(0, 1, 4), {{1, *flat_.Slice(0, 0, 3)}}, 0, {}),
      invalid("term 0.* overlaps"));
  const Tensor halves =
      Tensor::View(flat_.storage(), {4}, DType::kFloat16).value();
  EXPECT_THAT(Combine(flat_, {{1, halves}}, 0, {}),
              invalid("term 0, float16\\[4\\], overlaps"));
  const Tensor windows =
      Tensor::View(flat_.storage(), {2, 2}, {1, 1}, 0, DType::kFloat32).value();
  EXPECT_THAT(Combine(windows, {}, 7, {}), invalid("^Combine: .* repeats"));
  EXPECT_THAT(values_, ::testing::ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace tandem::kernels
