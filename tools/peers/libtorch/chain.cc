// Runs the cases of autograd/benchmark/chain_benchmark.cc on libtorch's
// autograd engine, for `tools/compare engine`.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/generated/variable_factories.h>

#include "tandem/autograd/benchmark/method.h"

namespace {

// Adapts libtorch's tensors to the interface that the benchmarks expect.
struct Libtorch {
  static at::Tensor Constant(float value) { return torch::full({1}, value); }
  static at::Tensor Parameter(float value) {
    return Constant(value).requires_grad_();
  }
  static void Backward(const at::Tensor& y) { y.backward(); }
  static float Gradient(const at::Tensor& x) { return x.grad().item<float>(); }
};

[[maybe_unused]] const bool registered =
    tandem::autograd::RegisterChains<Libtorch>();

}  // namespace

BENCHMARK_MAIN();
