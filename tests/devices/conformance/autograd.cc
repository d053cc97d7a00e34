// Device conformance cases for autograd: the Combine kernel, the operations
// that every device has, custom functions, and the streams on which backward
// steps run.

#include "tandem/autograd/grad_check.h"
#include "tandem/autograd/optimizers.h"
#include "tandem/autograd/scopes.h"
#include "tandem/autograd/testing/helpers.h"
#include "tandem/core/kernels/combine.h"
#include "tandem/tests/devices/conformance/suite.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using autograd::StreamScope;
using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;

// Adds an allocator on the device under test, and its default stream.
class AutogradTest : public DeviceTest {
 protected:
  const Allocator allocator_ = NewAllocator();
  const Stream default_stream_ = device_.default_stream();
};

TEST_F(AutogradTest, CombineAddsScalesFillsConvertsAndCopies) {
  const Tensor x = TensorOf({2, 3}, {1, 2, 3, 4, 5, 2049}, allocator_);
  const Tensor out = TensorOf({3, 2}, {0, 0, 0, 0, 0, 0}, allocator_);
  ASSERT_OK(kernels::Combine(*out.Slice(1, 1, 2), {}, 7, default_stream_));
  ASSERT_OK(kernels::Combine(out, {{2, out}, {-1, *x.Transpose(0, 1)}}, 0,
                             default_stream_));
  EXPECT_THAT(Values(out), ElementsAre(-1, 10, -2, 9, -3, 14 - 2049));
  // Convert to each type and back. The 16-bit types round 2049 to 2048.
  for (const auto& [dtype, last] : {std::pair{DType::kFloat64, 2049},
                                    {DType::kFloat16, 2048},
                                    {DType::kBFloat16, 2048}}) {
    const Tensor other = Tensor::Empty({2, 3}, dtype, allocator_).value();
    ASSERT_OK(kernels::Combine(other, {{1, x}}, 0, default_stream_));
    ASSERT_OK(kernels::Combine(out, {{2, *other.Transpose(0, 1)}}, 1,
                               default_stream_));
    EXPECT_THAT(Values(out), ElementsAre(3, 9, 5, 11, 7, 2 * last + 1));
  }
  EXPECT_THAT(kernels::Combine(out, {{1, x}}, 0, default_stream_),
              FailsWith(StatusCode::kInvalidArgument,
                        "float32\\[2, 3\\] does not fit"));
  EXPECT_THAT(kernels::Combine(TensorOf({}, {1}), {}, 0, default_stream_),
              FailsWith(StatusCode::kInvalidArgument, "a tensor is on cpu"));
}

TEST_F(AutogradTest, TheOperationsOfEveryDeviceHaveTheirDerivatives) {
  std::mt19937 random(0);
  const auto function = [&](absl::Span<const Variable> x) {
    const Variable joined =
        autograd::Concatenate({2 * x[0] - x[1], 1 - Transpose(x[1]) / 4}, 1);
    const Variable moved = Slice(Reshape(Transpose(joined), {-1}), 0, 1, 7);
    return CopyTo(Tanh(CopyTo(moved, {})), allocator_) + moved;
  };
  EXPECT_OK(autograd::GradCheck(
      function,
      {Random({2, 2}, random, allocator_), Random({2, 2}, random, allocator_)},
      {.order = 2}));
  // A GPU has only the operations above. The others must say so.
  if (device_.has_host_memory()) return;
  const Variable x = Scalar(1, allocator_);
  EXPECT_THAT((x * x).status(),
              FailsWith(StatusCode::kUnimplemented, "^Multiply: .* on cuda:0"));
  EXPECT_THAT(autograd::Adam({x}, {}).Step(),
              FailsWith(StatusCode::kUnimplemented, "^Adam"));
}

// A custom function that computes half the squared distance of its input to 3,
// and saves the difference for its backward step. Where a user would launch
// kernels of their own, it copies to the host and computes there.
class Loss final : public autograd::Function {
 public:
  std::string_view name() const override { return "Loss"; }

  absl::StatusOr<Variables> Forward(ForwardContext& context,
                                    absl::Span<const Variable> x) override {
    context.saved = {x[0] - 3};
    const Variable on_host = CopyTo(context.saved[0], {});
    return Variables{
        CopyTo(Sum(on_host * on_host) / 2, x[0].value().storage().allocator())};
  }

  absl::StatusOr<InputGradients> Backward(
      const BackwardContext& context,
      absl::Span<const Variable> gradients) const override {
    return InputGradients{context.saved[0] * Values(gradients[0])[0]};
  }
};

TEST_F(AutogradTest, ACustomFunctionTrains) {
  const Variable x = Variable::Parameter(TensorOf({3}, {-1, 0, 9}, allocator_));
  autograd::Sgd sgd({x}, {.learning_rate = 0.5, .momentum = 0.2});
  for (int step = 0; step < 30; ++step) {
    const StreamScope scope(step % 2 == 0 ? stream_ : other_);
    ASSERT_OK(Backward(Call(std::make_unique<Loss>(), {x})[0]));
    ASSERT_OK(sgd.Step());
    sgd.ClearGrads();
  }
  EXPECT_THAT(Values(x), Each(DoubleNear(3, 1e-4)));
}

// The loss has two branches on different streams, and the backward step of one
// stalls its stream. The caller's stream and the optimizer must both wait for
// it, without blocking the host.
TEST_F(AutogradTest, BackwardStepsGoOnTheirForwardStreamsAndAllAreWaitedFor) {
  const Variable x = Scalar(1, allocator_);
  std::optional<Stall> stall;
  const auto branch = [&](const Stream& stream, double factor) {
    const StreamScope scope(stream);
    return BackwardProbe::On(
        x, [&, stream, factor](const auto& context, const Variable& gradient) {
          EXPECT_EQ(context.stream, stream);
          if (stream == other_) stall.emplace(stream);
          return gradient * factor;
        });
  };
  const Stream caller = device_.NewStream().value();
  ASSERT_OK(
      Backward(branch(stream_, 2) + branch(other_, 5), {.stream = caller}));
  // The step frees blocks that the stalled stream has yet to read, and
  // allocates others.
  ASSERT_OK(autograd::Sgd({x}, {.learning_rate = 1}).Step());
  const Variable after = x * 1.0;
  EXPECT_FALSE(caller.Record().WaitFor(kMoment));
  stall->End();
  EXPECT_THAT(Grad(x), ElementsAre(7));
  EXPECT_THAT(Values(after), ElementsAre(-6));
}

}  // namespace
}  // namespace tandem::test
