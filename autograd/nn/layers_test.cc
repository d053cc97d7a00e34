// Checks each fused operation three ways: against values that PyTorch computed,
// against its own composed form, and by finite differences. The target sets
// OMP_NUM_THREADS to 3.

#include <map>
#include <string>
#include <thread>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/nn.h"
#include "tandem/autograd/testing/helpers.h"
#include "tandem/core/safetensors.h"
#include "tandem/examples/fused_op/swiglu.h"

namespace tandem::test {
namespace {

namespace nn = autograd::nn;
using absl::StatusCode;
using ::testing::ElementsAre;
using Inputs = absl::Span<const Variable>;
using Layer = std::function<Variable(Inputs)>;

// Expects each element to be right to `tolerance` times the largest.
void ExpectClose(const std::vector<double>& actual,
                 const std::vector<double>& expected, double tolerance = 3e-6) {
  ASSERT_EQ(actual.size(), expected.size());
  double largest = 0;
  for (const double each : expected) {
    largest = std::max(largest, std::abs(each));
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * largest) continue;
    FAIL() << "element " << i << " is " << actual[i] << ", and should be "
           << expected[i];
  }
}

// Returns a tensor that tests/training/record.py saved.
Tensor Recorded(const std::string& name) {
  return SafetensorsFile::Open("autograd/testing/from_pytorch.safetensors")
      ->Read(name)
      .value();
}

// Returns labels that cycle through `classes`.
Tensor Labels(const Dims& shape, int64_t classes) {
  const Tensor labels = Tensor::Empty(shape, DType::kInt64).value();
  for (int64_t i = 0; i < labels.numel(); ++i) {
    labels.data<int64_t>()[i] = i * 3 % classes;
  }
  return labels;
}

TEST(LayersTest, GiveTheValuesAndGradientsOfPyTorch) {
  const Tensor labels = TensorOf<int64_t>({2, 3}, {4, 0, 2, 1, 4, 3});
  const std::map<std::string, std::pair<int, Layer>> layers = {
      {"Linear", {3, [](Inputs x) { return nn::Linear(x[0], x[1], x[2]); }}},
      {"LayerNorm",
       {3, [](Inputs x) { return nn::LayerNorm(x[0], x[1], x[2]); }}},
      {"RmsNorm", {2, [](Inputs x) { return nn::RmsNorm(x[0], x[1]); }}},
      {"Gelu", {1, [](Inputs x) { return Gelu(x[0]); }}},
      {"GeluTanh", {1, [](Inputs x) { return nn::GeluTanh(x[0]); }}},
      {"Silu", {1, [](Inputs x) { return Silu(x[0]); }}},
      {"SwiGlu", {2, [](Inputs x) { return example::SwiGlu(x[0], x[1]); }}},
      {"CausalAttention",
       {3,
        [](Inputs x) {
          return nn::CausalAttention(x[0], x[1], x[2], {.heads = 2});
        }}},
      {"Embedding", {1, [&](Inputs x) { return Embedding(x[0], labels); }}},
      {"CrossEntropy",
       {1, [&](Inputs x) { return CrossEntropy(x[0], labels, 1); }}},
      {"LinearCrossEntropy", {2, [&](Inputs x) {
                                return nn::LinearCrossEntropy(x[0], x[1],
                                                              labels, 1);
                              }}}};
  for (const auto& [name, layer] : layers) {
    SCOPED_TRACE(name);
    Variables inputs;
    for (int i = 0; i < layer.first; ++i) {
      inputs.push_back(
          Variable::Parameter(Recorded(name + "/x" + std::to_string(i))));
    }
    const Variable result = layer.second(inputs);
    ExpectClose(Values(result), Values(Recorded(name + "/y")));
    ASSERT_OK(autograd::Backward(
        {{result, Variable::Constant(Recorded(name + "/dy"))}}));
    for (int i = 0; i < layer.first; ++i) {
      ExpectClose(Grad(inputs[i]),
                  Values(Recorded(name + "/dx" + std::to_string(i))));
    }
  }
}

struct LayerCase {
  std::vector<Dims> shapes;
  Layer layer;
};

// Returns a case for every fused operation, on `rows` rows of an even `width`.
std::map<std::string, LayerCase> EveryLayer(int64_t rows, int64_t width) {
  const Dims x = {2, rows, width};
  const Tensor labels = Labels({2, rows}, 5);
  return {
      {"Linear",
       {{x, {5, width}, {5}},
        [](Inputs in) { return nn::Linear(in[0], in[1], in[2]); }}},
      {"LinearInByOut",
       {{{width, rows}, {width, 3 * width}},
        [](Inputs in) {
          return nn::Linear(Transpose(in[0]), in[1], {},
                            nn::WeightLayout::kInByOut);
        }}},
      {"LayerNorm",
       {{x, {width}, {width}},
        [](Inputs in) { return nn::LayerNorm(in[0], in[1], in[2], 0.1); }}},
      {"LayerNormWithoutBias",
       {{{width, rows}, {width}},
        [](Inputs in) {
          return nn::LayerNorm(Transpose(in[0]), in[1], {}, 0.1);
        }}},
      {"RmsNorm",
       {{x, {width}},
        [](Inputs in) { return nn::RmsNorm(in[0], in[1], 0.1); }}},
      {"Activations",
       {{x},
        [](Inputs in) {
          return nn::GeluTanh(in[0] * 2) + Gelu(in[0]) * Silu(in[0]);
        }}},
      {"Softmax",
       {{x}, [](Inputs in) { return Softmax(in[0]) + LogSoftmax(in[0]); }}},
      // One operand is computed from the other, which a second derivative must
      // not count twice.
      {"SwiGlu",
       {{x}, [](Inputs in) { return example::SwiGlu(in[0], Tanh(in[0])); }}},
      {"Dropout",
       {{x},
        [](Inputs in) {
          return nn::Dropout(in[0] * in[0], 0.3, nn::Generator(1));
        }}},
      {"AttentionOnSlices",
       {{{2, rows, 3 * width}},
        [=](Inputs in) {
          const auto part = [&](int i) {
            return Slice(in[0], -1, i * width, (i + 1) * width);
          };
          return nn::CausalAttention(part(0), part(1), part(2), {.heads = 2});
        }}},
      {"AttentionWithCacheAndDropout",
       {{{1, rows, width}, {1, width, rows + 2}},
        [](Inputs in) {
          const Variable keys = Transpose(in[1]);
          return nn::CausalAttention(in[0], keys, keys,
                                     {.heads = 2,
                                      .scale = 0.3,
                                      .dropout = 0.2,
                                      .generator = nn::Generator(2)});
        }}},
      {"CrossEntropy",
       {{{2, rows, width + 3}},
        [=](Inputs in) { return CrossEntropy(in[0], labels, 3) * 2; }}},
      {"LinearCrossEntropy",
       {{x, {5, width}},
        [=](Inputs in) {
          return nn::LinearCrossEntropy(in[0], in[1], labels, 3) * 2;
        }}},
      {"TiedEmbedding",
       {{{5 * width, width}},
        [=](Inputs in) {
          return nn::LinearCrossEntropy(Tanh(Embedding(in[0], labels)) / width,
                                        in[0], labels) *
                 3;
        }}},
  };
}

// Returns a layer's result and then its gradients, in type T, from the same
// numbers.
template <typename T>
std::vector<std::vector<double>> Evaluate(const LayerCase& each,
                                          const Allocator& allocator = {}) {
  std::mt19937 random(1);
  const auto draw = [&](absl::Span<const int64_t> shape) {
    const std::vector<double> values = Values(Random<float>(shape, random));
    return TensorOf(shape, std::vector<T>(values.begin(), values.end()),
                    allocator);
  };
  Variables inputs;
  for (const Dims& shape : each.shapes) {
    inputs.push_back(Variable::Parameter(draw(shape)));
  }
  const Variable result = each.layer(inputs);
  std::vector<std::vector<double>> all = {Values(result)};
  EXPECT_OK(
      autograd::Backward({{result, Variable::Constant(draw(result.shape()))}}));
  for (const Variable& input : inputs) all.push_back(Grad(input));
  return all;
}

// 170 rows make several blocks of attention and of the norms, and with 22
// columns, several chunks of the loss.
TEST(LayersTest, MatchTheirComposedFormsOnTheCpuAndOnStreams) {
  const Allocator on_streams =
      allocator::CachingAllocator::Create(Device::HostStreams()).value();
  for (const auto& [rows, width] : {std::pair{1, 2}, {9, 38}, {170, 22}}) {
    for (const auto& [name, each] : EveryLayer(rows, width)) {
      SCOPED_TRACE(absl::StrFormat("%s on %d by %d", name, rows, width));
      const auto composed = Evaluate<double>(each);
      for (const Allocator& allocator : {Allocator(), on_streams}) {
        const auto fused = Evaluate<float>(each, allocator);
        for (size_t i = 0; i < fused.size(); ++i) {
          ExpectClose(fused[i], composed[i], 1e-5);
        }
      }
    }
  }
}

TEST(LayersTest, PassFiniteDifferencesToSecondOrder) {
  for (const auto& [name, each] : EveryLayer(2, 2)) {
    std::mt19937 random(1);
    std::vector<Tensor> doubles;
    std::vector<Tensor> floats;
    for (const Dims& shape : each.shapes) {
      doubles.push_back(Random(shape, random));
      floats.push_back(Random<float>(shape, random));
    }
    EXPECT_OK(autograd::GradCheck(each.layer, doubles, {.order = 2})) << name;
    EXPECT_OK(autograd::GradCheck(
        each.layer, floats, {.order = 2, .step = 2e-3, .tolerance = 1e-2}))
        << name;
  }
}

TEST(LayersTest, ThreadsChangeOnlyTheRoundingOfMatrixProducts) {
  const auto on_one_thread = [](const LayerCase& each) {
    std::vector<std::vector<double>> result;
    std::thread([&] {
      kernels::LimitThreads(1);
      result = Evaluate<float>(each);
    }).join();
    return result;
  };
  const auto cases = EveryLayer(150, 130);
  for (const char* name :
       {"LayerNorm", "Activations", "Dropout", "AttentionOnSlices"}) {
    EXPECT_TRUE(on_one_thread(cases.at(name)) ==
                Evaluate<float>(cases.at(name)))
        << name;
  }
  // Its products are cut into tiles both ways, and one into several calls.
  const LayerCase wide = {{{90, 30}, {2100, 30}, {2100}},
                          cases.at("Linear").layer};
  const auto threaded = Evaluate<float>(wide);
  const auto exact = Evaluate<double>(wide);
  for (size_t i = 0; i < exact.size(); ++i) ExpectClose(threaded[i], exact[i]);
}

// Returns the most memory that a layer and its backward pass need, beyond the
// operands.
size_t PeakBytes(const std::vector<Dims>& shapes, const Layer& layer) {
  const auto memory =
      allocator::CachingAllocator::Create(Device::Cpu()).value();
  Variables inputs;
  for (const Dims& shape : shapes) {
    inputs.push_back(Variable::Parameter(
        Tensor::Zeros(shape, DType::kFloat32, memory).value()));
  }
  const size_t before = memory.stats().live_bytes;
  EXPECT_OK(Backward(Sum(layer(inputs))));
  return memory.stats().peak_live_bytes - before;
}

TEST(LayersTest, HoldNoTensorThatTheyPromiseNotTo) {
  constexpr size_t kMatrix = size_t{1024} * 1024 * sizeof(float);
  const Tensor labels = Labels({1024}, 1024);
  EXPECT_LT(
      PeakBytes({{1, 1024, 4}},
                [](Inputs x) { return nn::CausalAttention(x[0], x[0], x[0]); }),
      kMatrix / 16);
  EXPECT_LT(PeakBytes({{1024, 4}, {1024, 4}},
                      [&](Inputs x) {
                        return nn::LinearCrossEntropy(x[0], x[1], labels);
                      }),
            kMatrix * 0.3);
  EXPECT_LT(PeakBytes({{1024, 1024}},
                      [&](Inputs x) { return CrossEntropy(x[0], labels); }),
            kMatrix * 2.1);
  // A tied table gets one gradient, into which all its uses are computed.
  const Tensor few = Labels({8}, 1024);
  EXPECT_LT(PeakBytes({{1024, 1024}},
                      [&](Inputs x) {
                        const Variable rows =
                            Embedding(x[0], few) + Embedding(x[0], few);
                        return nn::LinearCrossEntropy(rows, x[0], few);
                      }),
            kMatrix * 1.1);
}

TEST(LayersTest, TheLossIgnoresRowsWhateverTheyHold) {
  const Variable x = Variable::Parameter(TensorOf({2, 1}, {NAN, 0}));
  const Variable w = Variable::Parameter(TensorOf({2, 1}, {1, 3}));
  ASSERT_OK(Backward(
      nn::LinearCrossEntropy(x, w, TensorOf<int64_t>({2}, {-1, 0}), -1)));
  EXPECT_THAT(Grad(x), ElementsAre(0, 1));
  EXPECT_THAT(Grad(w), ElementsAre(0, 0));

  const Variable none =
      nn::LinearCrossEntropy(x, w, TensorOf<int64_t>({2}, {-1, -1}), -1);
  EXPECT_THAT(Values(none), ElementsAre(testing::IsNan()));
  ASSERT_OK(Backward(none));
  EXPECT_THAT(Grad(x), ElementsAre(0, 1));
}

TEST(LayersTest, NameWhatIsWrongWithTheirArguments) {
  const auto zeros = [](const Dims& shape) {
    return Variable::Parameter(Tensor::Zeros(shape, DType::kFloat32).value());
  };
  const Variable x = zeros({1, 2, 6});
  const nn::Generator generator(0);
  const std::vector<std::pair<Variable, std::string>> failures = {
      {nn::Linear(x, zeros({6, 3})),
       "Linear: .*float32.6, 3. do not fit as .* .out, in."},
      {nn::Linear(x, zeros({3, 6}), zeros({1})),
       "Linear: the bias must be .3."},
      {nn::LayerNorm(x, zeros({6}), zeros({5})),
       "LayerNorm: .* the bias float32.5."},
      {nn::RmsNorm(zeros({}), zeros({})), "RmsNorm: .* the weight"},
      {nn::RmsNorm(x, zeros({6}), -1), "RmsNorm: epsilon .* is -1"},
      {nn::Dropout(x, NAN, generator), "Dropout: the probability .* is nan"},
      {nn::CausalAttention(x, x, x, {.heads = 4}),
       "6 does not divide into 4 heads"},
      {nn::CausalAttention(x, x, x, {.heads = 0}), "into 0 heads"},
      {nn::CausalAttention(zeros({1, 3, 6}), x, x),
       "no more queries than keys"},
      {nn::CausalAttention(x, x, x, {.dropout = 0.1}), "needs a generator"},
      {nn::LinearCrossEntropy(x, zeros({3, 6}), Labels({1, 2}, 4)),
       "element 1 of the labels"},
      {nn::LinearCrossEntropy(x, zeros({6, 3}), Labels({1, 2}, 3)),
       "classes, width"},
      {nn::LayerNorm(nn::Linear(x, x), zeros({7})), "^Linear: "}};
  for (const auto& [result, pattern] : failures) {
    EXPECT_THAT(result.status(),
                FailsWith(StatusCode::kInvalidArgument, pattern));
  }
  EXPECT_EQ(generator.position(), 0);

  // No rows are no error.
  const Variable empty =
      nn::LayerNorm(nn::Linear(zeros({1, 0, 6}), zeros({4, 6})), zeros({4}));
  EXPECT_OK(
      Backward(Sum(nn::GeluTanh(nn::CausalAttention(empty, empty, empty)))));
}

// A leaf that counts how often a pass has walked to it without needing it.
class WalkCounter final : public autograd::engine::Node {
 public:
  std::string_view name() const override { return "WalkCounter"; }

  mutable int walks = 0;

 private:
  absl::Status Apply(autograd::engine::Step& /*step*/) override {
    return absl::OkStatus();
  }
  absl::Status CheckPrunable() const override {
    ++walks;
    return absl::OkStatus();
  }
};

TEST(FusedOpTest, ASecondDerivativeWalksTheGraphOnlyOnce) {
  const auto counter = MakeRef<WalkCounter>();
  const Variable x = Scalar(1);
  const Variable y =
      Silu(Silu(Silu(x + Variable::Computed(TensorOf({}, {1}), {counter}))));
  ASSERT_OK(Gradients(y, {x}, {.create_graph = true}));
  EXPECT_EQ(counter->walks, 1);
}

TEST(LayersTest, CrossEntropysLogitsMayBeOverwrittenBeforeBackward) {
  const Variable x = Variable::Parameter(TensorOf({1, 2}, {0, 0}));
  const Variable logits = x + 1;
  const Variable loss = CrossEntropy(logits, Labels({1}, 2));
  ASSERT_OK(logits.value().CopyFrom(TensorOf({1, 2}, {7, 9})));
  ASSERT_OK(Backward(loss));
  EXPECT_THAT(Grad(x), ElementsAre(-0.5, 0.5));
}

TEST(FusedOpTest, WithoutAComposedFormItRefusesWhatNeedsOne) {
  const auto twice = [](const Variable& x) {
    autograd::FusedOp op = {.name = "Twice", .saved_shapes = {{}}};
    op.forward = [](const autograd::FusedOp::Tensors& t) {
      if (*t.operand(0) < 0) throw std::domain_error("negative");
      *t.output() = 2 * *t.operand(0);
      *t.saved[0].data<float>() = 2;
      return absl::OkStatus();
    };
    op.backward = [](const autograd::FusedOp::Tensors& t) {
      *t.output() = *t.saved[0].data<float>() * *t.gradient();
      return absl::OkStatus();
    };
    return std::move(op).Run({x});
  };
  const Variable x = Scalar(3);
  ASSERT_OK(Backward(twice(x)));
  EXPECT_THAT(Grad(x), ElementsAre(2));
  EXPECT_THAT(twice(-x).status().ToString(),
              testing::ContainsRegex("Twice: .*negative"));
  EXPECT_THAT(
      Gradients(twice(x), {x}, {.create_graph = true}),
      FailsWith(StatusCode::kUnimplemented, "Twice: .*second derivative"));
  EXPECT_THAT(twice(Variable::Constant(TensorOf<double>({}, {1}))).status(),
              FailsWith(StatusCode::kUnimplemented, "Twice: .*float64"));
}

TEST(DropoutTest, DropsAtItsRateAndRepeatsForASeed) {
  const Variable ones = Expand(Scalar(1), {100000});
  const nn::Generator generator(5);
  const std::vector<double> first = Values(nn::Dropout(ones, 0.2, generator));
  EXPECT_NEAR(std::ranges::count(first, 0), 20000, 500);
  EXPECT_EQ(std::ranges::count(first, 0) + std::ranges::count(first, 1.25),
            100000);

  // Another draw, stream or seed agrees only as often as chance has it.
  for (const nn::Generator& other :
       {generator, nn::Generator(5, 1), nn::Generator(6)}) {
    const std::vector<double> second = Values(nn::Dropout(ones, 0.2, other));
    int both_dropped = 0;
    for (size_t i = 0; i < first.size(); ++i) {
      both_dropped += first[i] + second[i] == 0;
    }
    EXPECT_NEAR(both_dropped, 4000, 300);
  }
  generator.set_position(0);
  EXPECT_TRUE(Values(nn::Dropout(ones, 0.2, generator)) == first);
  EXPECT_THAT(Values(nn::Dropout(Scalar(1), 1, generator)), ElementsAre(0));
  EXPECT_TRUE(nn::Dropout(ones, 0, generator).IsSameAs(ones));
}

// A user's operation that draws random numbers: 1 plus a dropout mask, as a
// constant.
class MaskFunction final : public autograd::Function {
 public:
  explicit MaskFunction(nn::Generator generator)
      : generator_(std::move(generator)) {}

  std::string_view name() const override { return "Mask"; }
  absl::StatusOr<Variables> Forward(ForwardContext& /*context*/,
                                    Inputs x) override {
    return Variables{nn::Dropout(x[0] * 0 + 1, 0.5, generator_) + 1};
  }
  absl::StatusOr<InputGradients> Backward(const BackwardContext& /*context*/,
                                          Inputs /*gradients*/) const override {
    return InputGradients(1);
  }

 private:
  const nn::Generator generator_;
};

TEST(DropoutTest, CheckpointsRecomputeWithTheSameMasks) {
  const auto gradient = [](bool checkpoints) {
    const nn::Generator generator(3);
    const auto maybe_checkpoint = [&](const auto& function,
                                      const Variable& in) {
      return checkpoints ? autograd::Checkpoint(function, in) : function(in);
    };
    const auto inner = [&](const Variable& in) {
      const Variable mask =
          Call(std::make_unique<MaskFunction>(generator), {in})[0];
      return Gelu(nn::Dropout(in, 0.5, generator) * mask);
    };
    const auto outer = [&](const Variable& in) {
      const Variable h = inner(maybe_checkpoint(inner, inner(in) + 1) + 1);
      return nn::LinearCrossEntropy(h, h, Labels({8}, 8));
    };
    std::mt19937 random(0);
    const Variable x = Variable::Parameter(Random<float>({8, 8}, random));
    EXPECT_OK(Backward(maybe_checkpoint(outer, x)));
    EXPECT_EQ(generator.position(), 6);
    return Grad(x);
  };
  EXPECT_EQ(gradient(true), gradient(false));
}

TEST(AdamWTest, WithGroupsAndClippingGivesTheWeightsOfPyTorch) {
  const Tensor weights = Recorded("AdamW/before");
  const Variables w = {Variable::Parameter(*weights.Slice(0, 0, 1)),
                       Variable::Parameter(*weights.Slice(0, 1, 2))};
  autograd::AdamW adamw(w,
                        {.learning_rate = 7, .groups = {{{w[1]}, 0.5, 0.5}}});
  adamw.set_learning_rate(0.1);
  std::vector<double> norms;
  for (int step = 0; step < 3; ++step) {
    const Variable gradients = Slice(
        Variable::Constant(Recorded("AdamW/gradients")), 0, step, step + 1);
    ASSERT_OK(Backward(Sum(autograd::Concatenate(w, 0) * gradients)));
    ASSERT_OK_AND_ASSIGN(norms.emplace_back(), adamw.ClipGradientNorm(2));
    ASSERT_OK(adamw.Step());
    adamw.ClearGrads();
  }
  ExpectClose(norms, Values(Recorded("AdamW/norms")), 3e-7);
  ExpectClose(Values(weights), Values(Recorded("AdamW/after")), 3e-7);
}

TEST(AdamWTest, NamesAWrongGroupOrAGradientThatIsNotFinite) {
  const Variable a = Variable::Parameter(TensorOf({}, {1}), "a");
  const Variable b = Variable::Parameter(TensorOf({}, {1}), "b");
  EXPECT_THAT(autograd::AdamW({a}, {.groups = {{{b}}}}).Step(),
              FailsWith(StatusCode::kInvalidArgument,
                        "group 0 has Parameter b.* not among"));
  EXPECT_THAT(
      autograd::AdamW({a}, {.groups = {{{a}}, {{a}}}}).Step(),
      FailsWith(StatusCode::kInvalidArgument, "group 1 .* earlier group"));
  EXPECT_THAT(
      autograd::AdamW({a}, {.groups = {{{a}, -1}}}).Step(),
      FailsWith(StatusCode::kInvalidArgument, "group's scale .* is -1"));
  ASSERT_OK(Backward(a * 5 + b * INFINITY));
  EXPECT_THAT(autograd::AdamW({a, b}, {}).ClipGradientNorm(1),
              FailsWith(StatusCode::kOutOfRange, "Parameter b .* inf"));
  EXPECT_THAT(Grad(a), ElementsAre(5));
}

TEST(NamedParametersTest, KeepsTheirOrderAndNamesAMissingOne) {
  nn::NamedParameters parameters;
  ASSERT_OK(parameters.Add("z", TensorOf({}, {1})));
  ASSERT_OK(parameters.Add("a", TensorOf({}, {2})));
  EXPECT_THAT(parameters.Add("z", TensorOf({}, {3})),
              FailsWith(StatusCode::kInvalidArgument, "already .* z"));
  EXPECT_THAT(parameters.names(), ElementsAre("z", "a"));
  EXPECT_TRUE(parameters["a"].IsSameAs(parameters.variables()[1]));
  EXPECT_EQ(parameters.tensors()["z"].data(), parameters["z"].value().data());
  EXPECT_THAT(Backward(parameters["a"] * parameters["b"]),
              FailsWith(StatusCode::kNotFound, "no parameter called b"));
}

}  // namespace
}  // namespace tandem::test
