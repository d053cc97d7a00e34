// Tests backward passes over Variables: their options, hooks and checks,
// user-defined functions, and checkpoints.

#include <array>
#include <stdexcept>
#include <thread>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

using absl::StatusCode;
using autograd::Checkpoint;
using autograd::Gradients;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

TEST(BackwardTest, GradientsAccumulateAndNeverAliasEachOther) {
  const Variable a = Scalar(2);
  const Variable b = Scalar(3);
  const Variable seed = Variable::Constant(TensorOf({}, {10}));
  ASSERT_OK(autograd::Backward({{a + b, seed}}));
  ASSERT_OK(autograd::Backward({{a * b}, {a * a, seed}}));
  EXPECT_THAT(Grad(a), ElementsAre(53));
  EXPECT_THAT(Grad(b), ElementsAre(12));
  EXPECT_THAT(Values(seed), ElementsAre(10));
  EXPECT_THAT(autograd::Backward({{a, Variable::Constant(TensorOf({1}, {1}))}}),
              FailsWith(StatusCode::kInvalidArgument,
                        "float32\\[1\\] on cpu cannot be"));
}

TEST(BackwardTest, SecondPassNeedsTheGraphKeptButViewsLast) {
  const Variable x = Scalar(3);
  const Variable view = Reshape(x, {1});
  const Variable square = view * view;
  ASSERT_OK(Backward(square, {.keep_graph = true}));
  ASSERT_OK(Backward(square));
  EXPECT_THAT(Backward(square), FailsWith(StatusCode::kFailedPrecondition,
                                          "Multiply.*keep_graph"));
  ASSERT_OK(autograd::Sgd({x}, {.learning_rate = 1}).Step());
  x.ClearGrad();
  ASSERT_OK(Backward(view * view));
  EXPECT_THAT(Grad(x), ElementsAre(2 * (3 - 12)));
}

TEST(BackwardTest, OnlyWhatLeadsToTheInputsRuns) {
  const Variable a = Scalar(2);
  const Variable b = Scalar(3);
  // This node returns an invalid gradient, so any pass that runs it fails.
  const Variable pruned =
      BackwardProbe::On(b, [](const auto&, const auto&) { return Variable(); });
  const Variable middle = a * a;
  const Variable loss = middle * pruned;
  ASSERT_OK_AND_ASSIGN(
      const Variables gradients,
      Gradients(loss, {middle, a, pruned}, {.keep_graph = true}));
  EXPECT_THAT(Values(autograd::Concatenate(
                  {Reshape(gradients[0], {1}), Reshape(gradients[1], {1}),
                   Reshape(gradients[2], {1})},
                  0)),
              ElementsAre(3, 12, 4));
  EXPECT_THAT(Grad(a), IsEmpty());
  EXPECT_THAT(Gradients(middle, {b}),
              FailsWith(StatusCode::kInvalidArgument, "input 0.*allow_unused"));
  EXPECT_THAT(Values(Gradients(middle, {b}, {.allow_unused = true}).value()[0]),
              ElementsAre(0));
  ASSERT_OK(Backward(loss, {.inputs = {a}}));
  EXPECT_THAT(Grad(a), ElementsAre(12));
  EXPECT_THAT(Grad(b), IsEmpty());
}

TEST(BackwardTest, APenaltyOnAGradientIsDifferentiated) {
  const Variable x = Scalar(2);
  const Variable slope =
      Gradients(x * x * x, {x}, {.create_graph = true}).value()[0];
  ASSERT_OK(Backward(slope * slope));
  EXPECT_THAT(Grad(x), ElementsAre(36 * 8));
}

TEST(BackwardTest, NoGradScopeAndDetachCutTheHistory) {
  const Variable x = Scalar(2);
  EXPECT_FALSE((x.Detach() * x.Detach()).requires_grad());
  const autograd::NoGradScope no_grad;
  EXPECT_FALSE((x * x).requires_grad());
  const autograd::GradScope again;
  EXPECT_TRUE((x * x).requires_grad());
}

TEST(BackwardTest, HooksSeeAndReplaceGradients) {
  const Variable x = Scalar(2);
  const Variable square = x * x;
  std::vector<double> seen;
  ASSERT_OK_AND_ASSIGN(const int id, square.OnGradient([](const Variable& g) {
    return g * 10;
  }));
  ASSERT_OK(x.OnGradient([](const Variable& g) { return g + 1; }));
  ASSERT_OK(x.OnAccumulated([&] {
    seen.push_back(Grad(x)[0]);
    return absl::OkStatus();
  }));
  ASSERT_OK(Backward(square, {.keep_graph = true}));
  EXPECT_THAT(Values(Gradients(square * 2, {square}).value()[0]),
              ElementsAre(20));
  square.RemoveHook(id);
  ASSERT_OK(Backward(square));
  EXPECT_THAT(seen, ElementsAre(41, 46));
  ASSERT_OK(x.OnGradient([](const Variable& g) { return Reshape(g, {1}); }));
  EXPECT_THAT(Backward(x),
              FailsWith(StatusCode::kInvalidArgument,
                        "Parameter.*hook.*cannot be the gradient"));
}

TEST(BackwardTest, AChangeInPlaceIsAnErrorThatNamesTheOperation) {
  const auto changed = [](const char* pattern) {
    return FailsWith(StatusCode::kFailedPrecondition, pattern);
  };
  std::array<float, 2> memory = {1, 2};
  const Variable x =
      Variable::Parameter(Tensor::Borrow(absl::MakeSpan(memory)));
  const Variable loss = Sum(x * x);
  ASSERT_OK(Backward(loss, {.keep_graph = true}));
  ASSERT_OK(autograd::Sgd({x}, {}).Step());
  EXPECT_THAT(
      Backward(loss),
      changed("backward of Multiply: the float32\\[2\\] that it saved"));

  const Variable y = Exp(x);
  const Variable total = Sum(y);
  ASSERT_OK(y.value().Slice(0, 1, 2)->CopyFrom(TensorOf({1}, {0})));
  EXPECT_THAT(Backward(total), changed("backward of Exp"));
  EXPECT_THAT(Sum(y).status(),
              changed("^Sum: .* that Exp made has been changed"));
  EXPECT_OK(Sum(y.Detach()).status());
}

TEST(BackwardTest, TheNanCheckNamesWhatMadeTheFirst) {
  const Variable x = Scalar(0);
  const auto named = [](const char* pattern) {
    return FailsWith(StatusCode::kOutOfRange, pattern);
  };
  EXPECT_OK(Backward(Exp(Log(x - 1))));
  const autograd::NanCheckScope check;
  EXPECT_THAT(Backward(Exp(Log(x - 1))), named("^Log: its result"));
  EXPECT_THAT(Backward(x * Scalar(NAN)),
              named("^Multiply: operand 1.* came with a NaN"));
  EXPECT_THAT(Backward(Sqrt(Tanh(x)) * 0),
              named("^backward of Sqrt: its gradient for operand 0"));
  EXPECT_THAT(Backward(Sqrt(x) - Sqrt(x)),
              named("Parameter.*the sum for result 0"));
}

TEST(BackwardTest, MemoryComesFromTheOperandsAllocatorAndIsFreedAsThePassGoes) {
  const auto allocator =
      allocator::CachingAllocator::Create(Device::Cpu()).value();
  const Variable x = Variable::Parameter(
      Tensor::Zeros({100}, DType::kFloat32, allocator).value());
  size_t live_bytes_at_last_node = 0;
  Variable y = BackwardProbe::On(x, [&](const auto&, const Variable& gradient) {
    live_bytes_at_last_node = allocator.stats().live_bytes;
    return gradient;
  });
  for (int i = 0; i < 5; ++i) y = Tanh(y);
  y = Sum(y);
  // A vector takes 400 bytes. Before the pass, x, the five saved results of
  // Tanh and the sum are alive; at the last node, only x, one gradient and the
  // sum.
  EXPECT_EQ(allocator.stats().live_bytes, 400 + 5 * 400 + 4);
  ASSERT_OK(Backward(y));
  EXPECT_EQ(live_bytes_at_last_node, 400 + 400 + 4);
}

TEST(BackwardTest, PassesOnSeveralThreadsShareAGraphAndItsParameters) {
  const Variable x = Scalar(3);
  const Variable shared =
      Checkpoint([](const Variable& in) { return Relu(in * in); }, x);
  const auto run = [&] {
    for (int i = 0; i < 200; ++i) {
      EXPECT_OK(Backward(shared + x, {.keep_graph = true}));
    }
  };
  {
    const std::jthread other(run);
    run();
  }
  EXPECT_THAT(Grad(x), ElementsAre(400 * 7));
}

TEST(BackwardTest, APassRunsInTheBackground) {
  const Variable x = Scalar(3);
  Promise<> go;
  const Variable y = BackwardProbe::On(
      x, [may_continue = go.future()](const auto&, const Variable& gradient) {
        may_continue.Wait().IgnoreError();
        return gradient;
      });
  const auto ended = autograd::PrepareBackward({{y * y}}).value()->Start();
  EXPECT_FALSE(ended.IsReady());
  go.Set();
  ASSERT_OK(ended.Wait());
  EXPECT_THAT(Grad(x), ElementsAre(6));
}

// Freeing any of the three chains by recursion would overflow the stack.
TEST(BackwardTest, LongChainsAreFreedInConstantStack) {
  const Variable one = Scalar(1);
  Variable by_saved_values = one;
  Variable by_checkpoints = one;
  Variable by_errors = one + Variable();
  for (int i = 0; i < 100'000; ++i) {
    by_saved_values = by_saved_values * one;
    by_checkpoints = Checkpoint(autograd::Relu, by_checkpoints);
    by_errors = by_errors + one;
  }
  EXPECT_OK(Backward(by_checkpoints, {.keep_graph = true}));
  EXPECT_THAT(Grad(one), ElementsAre(1));
}

// A parameter's name must not be able to inject DOT syntax into ToGraphviz.
TEST(BackwardTest, APictureKeepsNamesAsText) {
  const Variable x = Variable::Parameter(TensorOf({}, {1}), "\"];\\N\n&lt;");
  EXPECT_EQ(
      autograd::ToGraphviz({Exp(x)}),
      "digraph backward {\n  n0 [label=\"Exp\", shape=box];\n  n0 -> n1;\n"
      "  n1 [label=\"Parameter \\\"];\\\\N &amp;lt; float32[]\"];\n}\n");
}

// A function of x and y with three results: exp(x), x * y, and an integer,
// which can have no gradient. It throws unless it is given two inputs.
class ExpAndProduct final : public autograd::Function {
 public:
  explicit ExpAndProduct(bool has_second_derivative)
      : has_second_derivative_(has_second_derivative) {}

  std::string_view name() const override { return "ExpAndProduct"; }
  int num_results() const override { return 3; }
  bool has_second_derivative() const override { return has_second_derivative_; }

  absl::StatusOr<Variables> Forward(ForwardContext& context,
                                    absl::Span<const Variable> x) override {
    if (x.size() != 2) throw std::runtime_error("two, please");
    const Variable exp = Exp(x[0]);
    context.saved = {x[0], x[1], exp};
    return Variables{exp, x[0] * x[1],
                     Variable::Constant(TensorOf<int>({}, {2}))};
  }

  absl::StatusOr<InputGradients> Backward(
      const BackwardContext& context,
      absl::Span<const Variable> g) const override {
    const Variables& saved = context.saved;
    InputGradients gradients = {g[0] * saved[2] + g[1] * saved[1],
                                std::nullopt};
    if (context.needs[1]) gradients[1] = g[1] * saved[0];
    return gradients;
  }

 private:
  const bool has_second_derivative_;
};

TEST(FunctionTest, HasSeveralResultsAndASecondDerivativeOnlyIfItSaysSo) {
  const std::vector<Tensor> inputs = {TensorOf<double>({2}, {0.5, -1}),
                                      TensorOf<double>({2}, {2, 3})};
  for (const bool has_second_derivative : {false, true}) {
    for (const bool uses_both : {false, true}) {
      const auto function = [&](absl::Span<const Variable> x) {
        const Variables y =
            Call(std::make_unique<ExpAndProduct>(has_second_derivative), x);
        EXPECT_FALSE(y[2].requires_grad());
        return uses_both ? y[0] * y[1] : y[1];
      };
      EXPECT_OK(autograd::GradCheck(function, inputs));
      EXPECT_EQ(
          autograd::GradCheck(function, inputs, {.order = 2}).code(),
          has_second_derivative ? StatusCode::kOk : StatusCode::kUnimplemented);
    }
  }
}

TEST(FunctionTest, ItsErrorsAndWrongGradientsAreNamed) {
  const Variable x = Scalar(1);
  EXPECT_THAT(Call(std::make_unique<ExpAndProduct>(false), {x})[2].status(),
              FailsWith(StatusCode::kUnknown, "^ExpAndProduct: .*two, please"));
  EXPECT_THAT(
      Backward(BackwardProbe::On(
          x, [](const auto&, const Variable& g) { return Reshape(g, {1}); })),
      FailsWith(
          StatusCode::kInvalidArgument,
          "backward of BackwardProbe: it gave float32\\[1\\] on cpu as the "
          "gradient of input 0"));
}

TEST(CheckpointTest, KeepsOnlyItsInputAndRecomputesOnce) {
  const auto allocator =
      allocator::CachingAllocator::Create(Device::Cpu()).value();
  std::mt19937 random(0);
  const Variable w =
      Variable::Parameter(Random<float>({100}, random, allocator));
  int calls = 0;
  const auto layers = [&](Variable x) {
    ++calls;
    for (int i = 0; i < 5; ++i) x = Tanh(x * w);
    return x;
  };
  const std::vector<double> plain =
      Values(Gradients(Sum(layers(layers(w))), {w}).value()[0]);
  calls = 0;
  const Variable loss = Sum(Checkpoint(
      [&](const Variable& x) { return layers(Checkpoint(layers, x)); }, w));
  // Only w and the loss are alive: none of the layers' results was kept.
  EXPECT_EQ(allocator.stats().live_bytes, 400 + 4);
  ASSERT_OK(Backward(loss));
  EXPECT_EQ(Grad(w), plain);
  // Each checkpoint calls `layers` twice, and the outer one's second call also
  // repeats the inner one's first.
  EXPECT_EQ(calls, 2 + 2 + 1);
  EXPECT_EQ(allocator.stats().live_bytes, 400 + 400 + 4);
}

TEST(CheckpointTest, ASecondCallThatDiffersIsAnError) {
  int calls = 0;
  const Variable y = Checkpoint(
      [&](const Variable& x) { return ++calls == 1 ? Exp(x) : Exp(Exp(x)); },
      Scalar(1));
  EXPECT_THAT(Backward(y), FailsWith(StatusCode::kFailedPrecondition,
                                     "recomputing a checkpoint: it saved 1 "
                                     "values the first time, and now 2"));
}

TEST(CheckpointTest, AParameterChangedBeforeTheSecondCallIsAnError) {
  const Variable w = Scalar(2);
  const auto shift = [&](const Variable& x) { return x + w; };
  const Variable direct =
      Checkpoint([&](const Variable& x) { return Exp(shift(x)); }, Scalar(1));
  const Variable nested = Checkpoint(
      [&](const Variable& x) { return Exp(Checkpoint(shift, x)); }, Scalar(1));
  ASSERT_OK(w.value().CopyFrom(TensorOf({}, {5.F})));
  for (const Variable& loss : {direct, nested}) {
    EXPECT_THAT(Backward(loss),
                FailsWith(StatusCode::kFailedPrecondition, "changed in place"));
  }
}

TEST(CheckpointTest, AHookAddedInsideRunsOnce) {
  const Variable x = Scalar(0);
  ASSERT_OK(Backward(Checkpoint(
      [](const Variable& v) {
        EXPECT_OK(
            v.OnGradient([](const Variable& gradient) { return -gradient; }));
        return Exp(v);
      },
      x * 1.0)));
  EXPECT_THAT(Grad(x), ElementsAre(-1));
}

TEST(CheckpointTest, APassInsideOrNoFunctionIsRefused) {
  EXPECT_THAT(
      Checkpoint(
          [calls = 0](const Variable& x) mutable {
            const absl::Status inner = calls++ == 0
                                           ? Gradients(Exp(x), {x}).status()
                                           : absl::OkStatus();
            return inner.ok() ? x : Variable::Failed(inner);
          },
          Scalar(1))
          .status(),
      FailsWith(StatusCode::kFailedPrecondition, "a pass cannot run inside"));
  EXPECT_THAT(Checkpoint(nullptr, Scalar(1)).status(),
              FailsWith(StatusCode::kInvalidArgument, "no function"));
}

TEST(BackwardTest, AReshapeThatCopiesIsNoView) {
  const Variable flat = Reshape(
      Transpose(Variable::Parameter(TensorOf({2, 2}, {1, 2, 3, 4}))), {4});
  ASSERT_OK(Backward(Sum(flat)));
  EXPECT_THAT(Backward(Sum(flat)), FailsWith(StatusCode::kFailedPrecondition,
                                             "Reshape.*keep_graph"));
  EXPECT_THAT(Reshape(flat, {-1, 3}).status(),
              FailsWith(StatusCode::kInvalidArgument, "-1, 3"));
}

// An addition passes one gradient tensor to both operands. That tensor may look
// free to be added to in place while another stream has yet to read it.
TEST(BackwardTest, RandomGraphsOnSeveralStreamsGiveTheCpusGradients) {
  const Device device = Device::HostStreams();
  const Allocator allocator =
      allocator::CachingAllocator::Create(device).value();
  const std::array streams = {device.default_stream(),
                              device.NewStream().value(),
                              device.NewStream().value()};
  // Returns the gradients of the three parameters of a random graph, which lie
  // on three streams or all on the CPU.
  const auto differentiate = [&](int seed, bool on_streams) {
    std::mt19937 random(seed);
    Variables values;
    for (const Stream& stream : streams) {
      const autograd::OpContext op_context =
          on_streams ? autograd::OpContext{stream, allocator}
                     : autograd::OpContext();
      values.push_back(
          Variable::Parameter(op_context.Copy(Random({1}, random)).value()));
    }
    for (int step = 0; step < 12; ++step) {
      const Variable a = values[values.size() - 1 - random() % 3];
      const Variable b = values[random() % values.size()];
      const uint32_t choice = random() % 4;
      values.push_back(choice < 2    ? a + b
                       : choice == 2 ? a * 0.5
                                     : Tanh(a * b));
    }
    EXPECT_OK(Backward(values.back()));
    std::vector<double> gradients;
    gradients.reserve(streams.size());
    for (size_t i = 0; i < streams.size(); ++i) {
      gradients.push_back(values[i].grad() ? Grad(values[i])[0] : 0);
    }
    return gradients;
  };
  for (int seed = 0; seed < 300; ++seed) {
    ASSERT_THAT(differentiate(seed, true),
                ::testing::Pointwise(::testing::DoubleNear(1e-9),
                                     differentiate(seed, false)))
        << seed;
  }
}

}  // namespace
}  // namespace tandem::test
