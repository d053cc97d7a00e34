// Times the forward and backward steps of each fused operation, and a step of
// each Adam, at the sizes of distilgpt2 with 4 sequences of 128 tokens.
// tools/peers/pytorch/layers.py does the same in PyTorch.

#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "benchmark/benchmark.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/nn.h"
#include "tandem/examples/fused_op/swiglu.h"

namespace tandem::autograd {
namespace {

using Inputs = absl::Span<const Variable>;

Variables RandomParameters(const std::vector<Dims>& shapes) {
  const Allocator memory =
      allocator::CachingAllocator::Create(Device::Cpu()).value();
  std::minstd_rand random(0);
  std::normal_distribution<float> draw;
  Variables parameters;
  for (const Dims& shape : shapes) {
    const Tensor value = Tensor::Empty(shape, DType::kFloat32, memory).value();
    std::generate_n(value.data<float>(), value.numel(),
                    [&] { return draw(random); });
    parameters.push_back(Variable::Parameter(value));
  }
  return parameters;
}

void Layer(benchmark::State& state, const std::vector<Dims>& shapes,
           const std::function<Variable(Inputs)>& function) {
  const Variables inputs = RandomParameters(shapes);
  const Variable gradient = function(inputs).Detach();
  for ([[maybe_unused]] const auto iteration : state) {
    const auto gradients = Gradients({{function(inputs), gradient}}, inputs);
    if (!gradients.ok()) {
      state.SkipWithError(gradients.status().ToString().c_str());
    }
  }
}

Dims Features() { return {4, 128, 768}; }
Dims Hidden() { return {4, 128, 3072}; }

BENCHMARK_CAPTURE(Layer, gelu, {Hidden()}, [](Inputs x) { return Gelu(x[0]); });
BENCHMARK_CAPTURE(Layer, gelu_tanh, {Hidden()},
                  [](Inputs x) { return nn::GeluTanh(x[0]); });
BENCHMARK_CAPTURE(Layer, silu, {Hidden()}, [](Inputs x) { return Silu(x[0]); });
BENCHMARK_CAPTURE(Layer, swiglu, {Hidden(), Hidden()},
                  [](Inputs x) { return example::SwiGlu(x[0], x[1]); });
BENCHMARK_CAPTURE(Layer, layer_norm, {Features(), {768}, {768}},
                  [](Inputs x) { return nn::LayerNorm(x[0], x[1], x[2]); });
BENCHMARK_CAPTURE(Layer, rms_norm, {Features(), {768}},
                  [](Inputs x) { return nn::RmsNorm(x[0], x[1]); });
BENCHMARK_CAPTURE(Layer, dropout, {Features()}, [](Inputs x) {
  return nn::Dropout(x[0], 0.1, nn::Generator(0));
});
BENCHMARK_CAPTURE(Layer, attention, {Features(), Features(), Features()},
                  [](Inputs x) {
                    return nn::CausalAttention(x[0], x[1], x[2], {.heads = 12});
                  });
BENCHMARK_CAPTURE(Layer, cross_entropy, {{512, 50257}}, [](Inputs x) {
  return CrossEntropy(x[0], Tensor::Zeros({512}, DType::kInt64).value());
});

template <typename Rule>
void Step(benchmark::State& state) {
  const Variables tensors = RandomParameters({{1 << 24}, {1 << 24}});
  Rule optimizer({tensors[0]}, {});
  const auto step = [&] {
    const absl::Status status = optimizer.Step({tensors[1].value()});
    if (!status.ok()) state.SkipWithError(status.ToString().c_str());
  };
  step();  // Allocates the state.
  for ([[maybe_unused]] const auto iteration : state) step();
}
BENCHMARK_TEMPLATE(Step, Adam)->Name("Layer/adam");
BENCHMARK_TEMPLATE(Step, AdamW)->Name("Layer/adamw");

}  // namespace
}  // namespace tandem::autograd
