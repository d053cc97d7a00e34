// Tests the import and export of tensors through DLPack, and the strided views
// on which import relies.

#include "tandem/core/dlpack.h"

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "tandem/tests/harness/matchers.h"

namespace tandem {
namespace {

using absl::StatusCode;
using test::FailsWith;
using ::testing::ElementsAre;

// Provides `foreign_`, a 2 by 3 tensor of int32 as another library would export
// it. Its deleter counts its calls in `deletions_`.
class DlpackTest : public ::testing::Test {
 protected:
  // Returns the elements of `tensor` in row-major order.
  static std::vector<int> ElementsOf(const Tensor& tensor) {
    const Tensor packed = tensor.Clone().value();
    return {packed.data<int>(), packed.data<int>() + packed.numel()};
  }

  std::array<int, 7> values_ = {0, 1, 2, 3, 4, 5, 6};
  std::array<int64_t, 2> shape_ = {2, 3};
  std::array<int64_t, 2> strides_ = {};
  int deletions_ = 0;
  DLManagedTensor foreign_ = {
      {values_.data(), {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape_.data()},
      &deletions_,
      [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
};

TEST_F(DlpackTest, DeleterRunsOnceAfterTheLastView) {
  foreign_.dl_tensor.byte_offset = sizeof(int);
  std::optional<Tensor> row = FromDlpack(&foreign_)->Slice(0, 1, 2).value();
  EXPECT_THAT(ElementsOf(*row), ElementsAre(4, 5, 6));
  EXPECT_EQ(deletions_, 0);
  row.reset();
  EXPECT_EQ(deletions_, 1);
}

TEST_F(DlpackTest, StridesMayBeNegativeOrZero) {
  foreign_.dl_tensor.strides = strides_.data();
  foreign_.dl_tensor.data = &values_[4];
  strides_ = {1, -2};
  ASSERT_OK_AND_ASSIGN(const Tensor reversed, FromDlpack(&foreign_));
  EXPECT_THAT(ElementsOf(reversed), ElementsAre(4, 2, 0, 5, 3, 1));
  EXPECT_EQ(reversed.storage().data(), values_.data());
  EXPECT_EQ(reversed.storage().size(), 6 * sizeof(int));
  strides_ = {0, 1};
  EXPECT_THAT(ElementsOf(FromDlpack(&foreign_).value()),
              ElementsAre(4, 5, 6, 4, 5, 6));
}

TEST_F(DlpackTest, ScalarsAndEmptyTensorsNeedNoShapeOrData) {
  DLManagedTensor scalar = foreign_;
  scalar.dl_tensor.ndim = 0;
  scalar.dl_tensor.shape = nullptr;
  scalar.deleter = nullptr;
  EXPECT_EQ(FromDlpack(&scalar).value().numel(), 1);
  shape_ = {0, 3};
  foreign_.dl_tensor.data = nullptr;
  EXPECT_EQ(FromDlpack(&foreign_).value().numel(), 0);
}

TEST_F(DlpackTest, RefusedTensorStaysTheCallers) {
  // Imports a copy of `foreign_` that `change` has made invalid.
  const auto import_with = [&](const std::function<void(DLTensor&)>& change) {
    DLManagedTensor changed = foreign_;
    change(changed.dl_tensor);
    return FromDlpack(&changed).status();
  };
  EXPECT_THAT(import_with([](DLTensor& t) { t.dtype.lanes = 4; }),
              FailsWith(StatusCode::kUnimplemented, "4 lanes"));
  EXPECT_THAT(import_with([](DLTensor& t) { t.device = {kDLCUDA, 1}; }),
              FailsWith(StatusCode::kInvalidArgument, "on cuda:1"));
  EXPECT_THAT(import_with([](DLTensor& t) { t.device = {kDLVulkan, 0}; }),
              FailsWith(StatusCode::kUnimplemented, "device type 7"));
  EXPECT_THAT(import_with([](DLTensor& t) { t.ndim = -1; }),
              FailsWith(StatusCode::kInvalidArgument, "not -1"));
  EXPECT_THAT(import_with([](DLTensor& t) { t.data = nullptr; }),
              FailsWith(StatusCode::kInvalidArgument, "data is null"));
  EXPECT_THAT(import_with([](DLTensor& t) { t.byte_offset = 1; }),
              FailsWith(StatusCode::kInvalidArgument, "not aligned"));
  strides_ = {INT64_MIN, 1};
  EXPECT_THAT(import_with([&](DLTensor& t) { t.strides = strides_.data(); }),
              FailsWith(StatusCode::kInvalidArgument, "more than 2.63"));
  EXPECT_THAT(FromDlpack(nullptr),
              FailsWith(StatusCode::kInvalidArgument, "null"));
  EXPECT_EQ(deletions_, 0);
}

TEST_F(DlpackTest, EveryTypeAndViewSurvivesARoundTrip) {
  for (int code = 0; IsValid(static_cast<DType>(code)); ++code) {
    const Tensor view = Tensor::Empty({4, 5}, static_cast<DType>(code))
                            ->Slice(1, 1, 3)
                            ->Transpose(0, 1)
                            .value();
    ASSERT_OK_AND_ASSIGN(const Tensor back, FromDlpack(ToDlpack(view).value()));
    EXPECT_EQ(back.Describe(), view.Describe());
    EXPECT_EQ(back.data(), view.data());
    EXPECT_THAT(back.strides(), ElementsAre(1, 5));
  }
  EXPECT_THAT(ToDlpack(Tensor::Borrow(absl::MakeConstSpan(values_))),
              FailsWith(StatusCode::kInvalidArgument, "read-only"));
}

TEST(StridedViewTest, MustLieInsideItsStorage) {
  const Storage storage = Allocator().Allocate(24).value();
  EXPECT_OK(Tensor::View(storage, {3}, {-2}, 20, DType::kInt32));
  EXPECT_THAT(Tensor::View(storage, {3}, {-2}, 12, DType::kInt32),
              FailsWith(StatusCode::kInvalidArgument, "outside"));
  EXPECT_THAT(Tensor::View(storage, {3}, {2}, 8, DType::kInt32),
              FailsWith(StatusCode::kInvalidArgument, "needs 28 bytes"));
  EXPECT_THAT(Tensor::View(storage, {3}, {1, 1}, 0, DType::kInt32),
              FailsWith(StatusCode::kInvalidArgument, "do not fit"));
}

}  // namespace
}  // namespace tandem
