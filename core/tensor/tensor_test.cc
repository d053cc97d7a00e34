// Tests tensor views and their argument checks, the lifetime of wrapped
// storage, and the rounding of the half-precision types.

#include "tandem/core/tensor.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::ElementsAre;

// Returns an int32 tensor whose elements are 0, 1, 2 and so on.
Tensor Iota(absl::Span<const int64_t> shape) {
  Tensor tensor = Tensor::Empty(shape, DType::kInt32).value();
  std::iota(tensor.data<int>(), tensor.data<int>() + tensor.numel(), 0);
  return tensor;
}

// Returns the elements of `tensor` in row-major order.
std::vector<int> Values(const absl::StatusOr<Tensor>& tensor) {
  const Tensor dense = tensor.value().Clone().value();
  return {dense.data<int>(), dense.data<int>() + dense.numel()};
}

TEST(TensorTest, ViewsShareTheElements) {
  const Tensor matrix = Iota({2, 3});
  EXPECT_THAT(Values(matrix.Slice(1, 1, 2)), ElementsAre(1, 4));
  EXPECT_THAT(Values(matrix.Slice(0, 1, 2)), ElementsAre(3, 4, 5));
  EXPECT_THAT(Values(matrix.Slice(1, 3, 3)), ElementsAre());
  EXPECT_THAT(Values(matrix.Transpose(0, 1)), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(Values(Iota({2, 1}).Expand({2, 2, 2})),
              ElementsAre(0, 0, 1, 1, 0, 0, 1, 1));
  EXPECT_THAT(Values(Iota({2, 2, 3}).Slice(2, 1, 3)->Transpose(0, 1)),
              ElementsAre(1, 2, 7, 8, 4, 5, 10, 11));
  EXPECT_THAT(Values(Iota({})), ElementsAre(0));

  ASSERT_OK(matrix.Slice(1, 2, 3)->CopyFrom(Iota({2, 1})));
  EXPECT_THAT(Values(matrix), ElementsAre(0, 1, 0, 3, 4, 1));
}

TEST(TensorTest, KnowsWhenItIsContiguous) {
  const Tensor matrix = Iota({2, 3});
  EXPECT_TRUE(matrix.Slice(0, 1, 2)->is_contiguous());
  EXPECT_TRUE(matrix.Slice(0, 1, 2)->Transpose(0, 1)->is_contiguous());
  EXPECT_FALSE(matrix.Slice(1, 0, 2)->is_contiguous());
}

TEST(TensorTest, BorrowInfersTheType) {
  std::vector<uint16_t> values(3);
  const Tensor tensor = Tensor::Borrow(absl::MakeSpan(values));
  EXPECT_EQ(tensor.Describe(), "uint16[3]");
  EXPECT_EQ(tensor.data(), values.data());
}

TEST(TensorTest, BadArgumentsAreNamed) {
  const auto invalid = [](const char* pattern) {
    return FailsWith(StatusCode::kInvalidArgument, pattern);
  };
  const Tensor matrix = Iota({2, 3});
  EXPECT_THAT(Tensor::Empty({2, -1}, DType::kBool),
              invalid("\\[2, -1\\] has a negative"));
  EXPECT_THAT(Tensor::Empty({int64_t{1} << 62, 0, 4}, DType::kBool),
              invalid("more than 2\\^63"));
  EXPECT_THAT(Tensor::Empty({int64_t{1} << 60}, DType::kBool),
              FailsWith(StatusCode::kResourceExhausted, "bytes"));
  EXPECT_THAT(Tensor::View(matrix.storage(), {4}, DType::kInt64),
              invalid("needs 32 bytes.* has 24"));
  EXPECT_THAT(Tensor::View(Storage::Borrow(matrix.data<char>() + 1, 8), {1},
                           DType::kInt32),
              invalid("not aligned"));
  EXPECT_THAT(matrix.Slice(2, 0, 1), invalid("no dimension 2"));
  EXPECT_THAT(matrix.Slice(1, 2, 4), invalid("\\[2, 4\\) is not a range"));
  EXPECT_THAT(matrix.Reshape({5}), invalid("number of elements"));
  EXPECT_THAT(matrix.Transpose(0, 1)->Reshape({6}), invalid("not contiguous"));
  EXPECT_THAT(matrix.Expand({3}), invalid("does not broadcast"));
  EXPECT_THAT(Iota({3}).Expand({2, 3})->CopyFrom(matrix), invalid("repeats"));
}

TEST(StorageTest, ForeignMemoryIsKeptUntilEveryRecordedStreamPasses) {
  const Device device = Device::HostStreams();
  const Stream idle = device.default_stream();
  ASSERT_OK_AND_ASSIGN(const Stream stalled, device.NewStream());
  Promise<> stall;
  stall.future().WaitOn(stalled);
  std::vector<int> values(8);
  Promise<> deleted;
  {
    const Storage storage =
        Storage::Wrap(values.data(), 32, [&] { deleted.Set(); });
    Tensor::View(storage, {8}, DType::kInt32)
        ->Slice(0, 4, 6)
        ->RecordStream(stalled);
    storage.RecordStream(idle);
  }
  ASSERT_OK(idle.Synchronize());
  EXPECT_FALSE(deleted.future().IsReady());
  stall.Set();
  EXPECT_OK(deleted.future().Wait());
}

// Checks that each finite value of type Half survives a round trip through
// float, and that a float midway between two of them rounds to the even one.
// `infinity` is the bit pattern of positive infinity.
template <typename Half>
void CheckRounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity - 1; ++bits) {
    const float low = Half{bits}.ToFloat();
    const float high = Half{static_cast<uint16_t>(bits + 1)}.ToFloat();
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(Half::FromFloat(low).bits, bits);
    ASSERT_EQ(Half::FromFloat(-low).bits, bits | 0x8000);
    ASSERT_EQ(Half::FromFloat(std::nextafter(middle, low)).bits, bits);
    ASSERT_EQ(Half::FromFloat(middle).bits, bits + bits % 2);
    ASSERT_EQ(Half::FromFloat(std::nextafter(middle, high)).bits, bits + 1);
  }
  EXPECT_EQ(Half::FromFloat(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_TRUE(std::isinf(Half{infinity}.ToFloat()));
  EXPECT_TRUE(std::isnan(
      Half::FromFloat(std::numeric_limits<float>::signaling_NaN()).ToFloat()));
}

TEST(DTypeTest, HalvesRoundToNearestEven) {
  CheckRounding<Float16>(0x7C00);
  CheckRounding<BFloat16>(0x7F80);
  EXPECT_EQ(Float16{0x3C00}.ToFloat(), 1);
  EXPECT_EQ(Float16{0x0001}.ToFloat(), 0x1p-24F);
  EXPECT_EQ(Float16{0x7BFF}.ToFloat(), 65504);
  EXPECT_EQ(BFloat16{0xC040}.ToFloat(), -3);
}

}  // namespace
}  // namespace tandem
