// Tests long lists of hooks, inputs, saved values and slices. The tests that do
// not count their work take a fraction of a second. Copying or searching the
// list for each of its entries would make that minutes.

#include <memory>
#include <utility>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

TEST(LongListsTest, HooksAreAddedAndRemoved) {
  const Variable x = Scalar(1);
  autograd::engine::Node& node = *x.edge().node;
  std::vector<int> ids(200'000);
  std::vector<size_t> called;
  for (size_t i = 0; i < ids.size(); ++i) {
    ids[i] = node.AddHook(autograd::engine::Node::When::kBefore,
                          [&called, i](autograd::engine::Step&) {
                            called.push_back(i);
                            return absl::OkStatus();
                          });
  }
  for (size_t i = 1; i + 1 < ids.size(); ++i) node.RemoveHook(ids[i]);
  ASSERT_OK(Backward(x * 2));
  node.RemoveHook(ids[0]);
  ASSERT_OK(Backward(x * 2));
  EXPECT_THAT(called, ::testing::ElementsAre(0, 199'999, 199'999));
}

// Returns its last input, which it also saves once for each input.
class SaveLastInput final : public autograd::Function {
 public:
  std::string_view name() const override { return "SaveLastInput"; }
  absl::StatusOr<Variables> Forward(
      ForwardContext& context, absl::Span<const Variable> inputs) override {
    context.saved.assign(inputs.size(), inputs.back());
    return Variables{inputs.back()};
  }
  absl::StatusOr<InputGradients> Backward(
      const BackwardContext& context,
      absl::Span<const Variable> gradients) const override {
    InputGradients given(context.needs.size());
    given.back() = gradients[0] * context.saved[0];
    return given;
  }
};

TEST(LongListsTest, AFunctionSavesManyOfItsInputs) {
  Variables inputs(150'000, Scalar(1).Detach());
  inputs.back() = Scalar(3);
  ASSERT_OK(Backward(Call(std::make_unique<SaveLastInput>(), inputs)[0]));
  EXPECT_THAT(Grad(inputs.back()), ::testing::ElementsAre(3));
}

TEST(LongListsTest, TheGradientsOfManySlicesGoIntoOneTensor) {
  constexpr int64_t kColumns = 200;
  ASSERT_OK_AND_ASSIGN(const auto memory,
                       allocator::CachingAllocator::Create(Device::Cpu()));
  const Variable x = Variable::Parameter(
      Tensor::Zeros({2, kColumns}, DType::kFloat32, memory).value());
  Variables columns;
  std::vector<double> expected(2 * kColumns);
  for (int64_t i = 0; i < kColumns; ++i) {
    const auto weight = static_cast<double>(i);
    columns.push_back(Slice(x, 1, i, i + 1) * weight);
    expected[i] = expected[kColumns + i] = weight;
  }
  const Variable loss = Sum(autograd::Concatenate(columns, 0));
  memory.StartTrace();
  ASSERT_OK(Backward(loss));
  size_t bytes = 0;
  for (const allocator::TraceEvent& event : memory.StopTrace().events) {
    if (!event.is_free) bytes += event.bytes;
  }
  EXPECT_LT(bytes, 10 * x.value().nbytes());
  EXPECT_EQ(Grad(x), expected);
}

TEST(LongListsTest, ASlicesGradientIsSeenWholeAndAddsToAnyOther) {
  using ::testing::ElementsAre;
  const Variable x = Variable::Parameter(TensorOf({3}, {0, 0, 0}));
  const Variable head = Slice(x, 0, 0, 2);
  const Variable tail = Slice(x, 0, 1, 3);
  EXPECT_THAT(Values(Gradients(Sum(tail), {x}).value()[0]),
              ElementsAre(0, 1, 1));
  // Sum's gradient is a view that cannot be written, and a product's can be.
  for (const Variable& loss :
       {Sum(head) + Sum(tail) + Sum(x), Sum(x) + Sum(head) + Sum(tail),
        Sum(head) + Sum(x * 1) + Sum(tail)}) {
    EXPECT_THAT(Values(Gradients(loss, {x}).value()[0]), ElementsAre(2, 3, 2));
  }
  ASSERT_OK(x.OnGradient([](const Variable& whole) { return whole + 1; }));
  ASSERT_OK(Backward(Sum(head)));
  EXPECT_THAT(Grad(x), ElementsAre(2, 2, 1));
}

}  // namespace
}  // namespace tandem::test
