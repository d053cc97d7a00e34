// Tests the overlap checks against a comparison of every byte, and what
// CheckWritable and CopyFrom do with their answers.

#include "tandem/core/tensor/overlap.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <numeric>
#include <random>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem {
namespace {

using ::testing::ElementsAre;

auto IsRefused(const char* pattern) {
  return test::FailsWith(absl::StatusCode::kInvalidArgument, pattern);
}

// The size of the memory in which the random views lie.
constexpr int kArenaBytes = 256;

// A view, and the bytes of the arena that it covers, found by brute force.
struct CoveredView {
  Tensor tensor;
  std::vector<int64_t> offsets;  // Of the elements, in row-major order.
  std::bitset<kArenaBytes> bytes;
};

// Returns a view of `arena` with a random type, offset and shape, and strides
// that may be negative, zero or interleaved.
CoveredView RandomView(const Storage& arena, std::mt19937& random) {
  const auto below = [&](int limit) {
    return static_cast<int64_t>(random() % limit);
  };
  while (true) {
    const DType dtype = std::array{DType::kInt8, DType::kInt8, DType::kInt16,
                                   DType::kInt32, DType::kInt64}[below(5)];
    const auto size = static_cast<int64_t>(SizeOf(dtype));
    const int64_t offset = below(kArenaBytes) / size * size;
    Dims shape(below(4));
    Dims strides(shape.size());
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      shape[dim] = below(40) == 0 ? 0 : 1 + below(5);
      strides[dim] = below(2) == 0 ? below(9) - 4 : below(61) - 30;
    }
    const auto tensor = Tensor::View(arena, shape, strides, offset, dtype);
    if (!tensor.ok()) continue;
    CoveredView view = {*tensor};
    for (int64_t element = 0; element < tensor->numel(); ++element) {
      int64_t at = offset;
      int64_t rest = element;
      for (size_t dim = shape.size(); dim-- > 0; rest /= shape[dim]) {
        at += rest % shape[dim] * strides[dim] * size;
      }
      view.offsets.push_back(at);
      for (int64_t byte = 0; byte < size; ++byte) view.bytes.set(at + byte);
    }
    return view;
  }
}

Overlap OverlapByBruteForce(const CoveredView& a, const CoveredView& b) {
  if ((a.bytes & b.bytes).none()) return Overlap::kNone;
  return a.offsets == b.offsets && a.tensor.shape() == b.tensor.shape() &&
                 a.tensor.dtype() == b.tensor.dtype()
             ? Overlap::kSameView
             : Overlap::kPartial;
}

// Returns 300 random views of one arena, the same ones on every run.
std::vector<CoveredView> RandomViews() {
  const Storage arena = Allocator().Allocate(kArenaBytes).value();
  std::mt19937 random(1);
  std::vector<CoveredView> views(300);
  for (CoveredView& view : views) view = RandomView(arena, random);
  return views;
}

// Returns a view of int8 in a terabyte that does not exist, for layouts too
// large to allocate. Its elements must not be touched.
Tensor Unbacked(const Dims& shape, const Dims& strides, size_t offset = 0) {
  static char origin = 0;
  return Tensor::View(Storage::Borrow(&origin, size_t{1} << 40), shape, strides,
                      offset, DType::kInt8)
      .value();
}

absl::Status CheckList(const std::vector<Tensor>& tensors,
                       Repeats repeats = Repeats::kRefused) {
  std::vector<const Tensor*> pointers;
  pointers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return CheckDisjoint("views", pointers, repeats);
}

TEST(OverlapTest, OneViewAgreesWithBruteForce) {
  const Storage arena = Allocator().Allocate(kArenaBytes).value();
  std::mt19937 random(0);
  for (int trial = 0; trial < 5000; ++trial) {
    const CoveredView view = RandomView(arena, random);
    ASSERT_EQ(OverlapsItself(view.tensor).value(),
              view.bytes.count() < view.tensor.nbytes())
        << DescribeLayout(view.tensor);
  }
}

TEST(OverlapTest, PairsAgreeWithBruteForce) {
  const std::vector<CoveredView> views = RandomViews();
  for (const CoveredView& a : views) {
    for (const CoveredView& b : views) {
      ASSERT_EQ(OverlapOf(a.tensor, b.tensor).value(),
                OverlapByBruteForce(a, b))
          << DescribeLayout(a.tensor) << " and " << DescribeLayout(b.tensor);
    }
  }
}

TEST(OverlapTest, ListsAgreeWithBruteForce) {
  const std::vector<CoveredView> views = RandomViews();
  std::mt19937 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    // Grow a list of disjoint views, by keeping each one that fits.
    std::vector<Tensor> list;
    std::bitset<kArenaBytes> taken;
    for (int i = 0; i < 30; ++i) {
      const CoveredView& view = views[random() % views.size()];
      const bool fits = (taken & view.bytes).none();
      list.push_back(view.tensor);
      ASSERT_EQ(CheckList(list).ok(), fits) << "in trial " << trial;
      if (fits) {
        taken |= view.bytes;
      } else {
        list.pop_back();
      }
    }
  }
}

TEST(OverlapTest, HugeInterleavedViewsStayWithinTheLimit) {
  constexpr int64_t kRows = 100'000'000;
  const auto is_disjoint = test::IsOkAndHolds(Overlap::kNone);
  // Two columns; even and odd elements; and x[::2, 0, ::2] and x[::3, 1, ::3].
  EXPECT_THAT(OverlapOf(Unbacked({kRows}, {7}), Unbacked({kRows}, {7}, 3)),
              is_disjoint);
  EXPECT_THAT(OverlapOf(Unbacked({kRows}, {4}), Unbacked({kRows}, {6}, 1)),
              is_disjoint);
  EXPECT_THAT(OverlapOf(Unbacked({kRows, 15}, {120, 2}),
                        Unbacked({kRows, 10}, {180, 3}, 30)),
              is_disjoint);
  EXPECT_THAT(OverlapsItself(Unbacked({kRows, 2}, {2, 3})),
              test::IsOkAndHolds(false));
}

TEST(OverlapTest, LongListsOfInterleavedViewsAreNotComparedPairByPair) {
  // Comparing all pairs would exceed the limit on steps.
  constexpr int64_t kCount = 4000;
  std::vector<Tensor> columns;
  std::vector<Tensor> tiles;
  for (int64_t i = 0; i < kCount; ++i) {
    columns.push_back(Unbacked({5, 10}, {10 * kCount, kCount}, i));
    tiles.push_back(
        Unbacked({3, 2}, {kCount, 1}, i % 2 * 3 * kCount + i / 2 * 2));
  }
  EXPECT_OK(CheckList(columns));
  EXPECT_OK(CheckList(tiles));
  columns.push_back(Unbacked({1}, {1}, 7 * kCount + 123));
  EXPECT_THAT(CheckList(columns),
              IsRefused("^views 123 and 4000 overlap: int8\\[5, 10\\] with "
                        "strides \\[40000, 4000\\] and int8\\[1\\]$"));

  const std::vector<Tensor> repeated(kCount, columns[0]);
  EXPECT_OK(CheckList(repeated, Repeats::kAllowed));
  EXPECT_THAT(CheckList(repeated), IsRefused("views 0 and 1 overlap"));
}

TEST(OverlapTest, ALayoutThatIsTooComplexIsRefused) {
  // Many unrelated strides of similar size make a hard subset-sum problem.
  std::mt19937 random(0);
  Dims strides(28);
  for (int64_t& stride : strides) {
    stride = (int64_t{1} << 34) + static_cast<int64_t>(random());
  }
  const Tensor tangled = Unbacked(Dims(strides.size(), 2), strides);
  EXPECT_THAT(tangled.CheckWritable(),
              IsRefused("too complex .* 1000000 steps.* int8\\[2, 2, "));
}

TEST(OverlapTest, ATensorWhoseElementsOverlapCannotBeWritten) {
  EXPECT_THAT(Unbacked({2, 2}, {1, 1}).CheckWritable(),
              IsRefused("int8\\[2, 2\\] with strides \\[1, 1\\] repeats"));
  EXPECT_THAT(Unbacked({4, 3}, {2, -3}, 6).CheckWritable(),
              IsRefused("repeats"));
  EXPECT_OK(Unbacked({3, 3}, {2, -3}, 6).CheckWritable());
}

// How a test calls CopyFrom.
enum class CopyMode { kNoStream, kCpuStream, kHostStream };

class OverlappingCopyTest : public ::testing::TestWithParam<CopyMode> {
 protected:
  OverlappingCopyTest() { std::iota(values_.begin(), values_.end(), 0); }

  // Returns a view of `values_` whose first element is values_[first].
  Tensor ViewAt(size_t first, const Dims& shape, const Dims& strides) {
    return Tensor::View(Storage::Borrow(values_.data(), sizeof(values_)), shape,
                        strides, first * sizeof(int), DType::kInt32)
        .value();
  }

  static absl::Status Copy(const Tensor& target, const Tensor& source) {
    if (GetParam() == CopyMode::kNoStream) return target.CopyFrom(source);
    const Device device = GetParam() == CopyMode::kCpuStream
                              ? Device::Cpu()
                              : Device::HostStreams();
    return target.CopyFrom(source, device.default_stream()).Wait();
  }

  std::array<int, 6> values_;
};

INSTANTIATE_TEST_SUITE_P(Modes, OverlappingCopyTest,
                         ::testing::Values(CopyMode::kNoStream,
                                           CopyMode::kCpuStream,
                                           CopyMode::kHostStream));

TEST_P(OverlappingCopyTest, Transposes) {
  ASSERT_OK(Copy(ViewAt(0, {2, 2}, {2, 1}), ViewAt(0, {2, 2}, {1, 2})));
  EXPECT_THAT(values_, ElementsAre(0, 2, 1, 3, 4, 5));
}

TEST_P(OverlappingCopyTest, Reverses) {
  ASSERT_OK(Copy(ViewAt(0, {6}, {1}), ViewAt(5, {6}, {-1})));
  EXPECT_THAT(values_, ElementsAre(5, 4, 3, 2, 1, 0));
}

TEST_P(OverlappingCopyTest, Shifts) {
  ASSERT_OK(Copy(ViewAt(1, {5}, {1}), ViewAt(0, {5}, {1})));
  EXPECT_THAT(values_, ElementsAre(0, 0, 1, 2, 3, 4));
  ASSERT_OK(Copy(ViewAt(2, {2}, {2}), ViewAt(0, {2}, {2})));
  EXPECT_THAT(values_, ElementsAre(0, 0, 0, 2, 1, 4));
}

TEST_P(OverlappingCopyTest, LeavesTheSameViewAsItIs) {
  ASSERT_OK(Copy(ViewAt(0, {6}, {1}), ViewAt(0, {6}, {1})));
  EXPECT_THAT(values_, ElementsAre(0, 1, 2, 3, 4, 5));
}

}  // namespace
}  // namespace tandem
