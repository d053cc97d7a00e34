// Measures the lower bound on training: a model's matrix products and nothing
// else, computed by the library that Tandem uses (oneDNN). Two threads stand in
// for the two ranks.
//
//   matrix_products mlp    prints the seconds of each epoch of //examples/train
//   matrix_products gpt2   prints those of each step of distilgpt2, with 4
//   sequences
//                          of 128 tokens.

#include <oneapi/dnnl/dnnl.h>

#include <barrier>
#include <chrono>
#include <iostream>
#include <memory_resource>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/allocator/memory_resource.h"

namespace {

using Matrix = std::pmr::vector<float>;

// The matrices of one linear layer, y = x * w, and the gradients dx and dw.
// Their values do not matter, so y also stands in for its own gradient.
struct Layer {
  void Forward() {
    dnnl_sgemm('N', 'N', rows, out, in, 1, x.data(), in, w.data(), out, 0,
               y.data(), out);
  }
  void Backward() {
    dnnl_sgemm('T', 'N', in, out, rows, 1, x.data(), in, y.data(), out, 0,
               dw.data(), out);
    if (!needs_dx) return;
    dnnl_sgemm('N', 'T', rows, in, out, 1, y.data(), out, w.data(), out, 0,
               dx.data(), in);
  }

  int rows;
  int in;
  int out;
  bool needs_dx = true;
  int repeats = 1;
  Matrix x = Matrix(rows * in, 0.5F);
  Matrix w = Matrix(in * out, 0.25F);
  Matrix y = Matrix(rows * out, 0.F);
  Matrix dx = x;
  Matrix dw = w;
};

struct Workload {
  std::vector<Layer> layers;
  int samples;  // How many times to print.
  int steps_per_sample;
};

// The two ranks share Fashion-MNIST's 60,000 training images, in batches of 64.
Workload Mlp() {
  return {{{64, 784, 256, false}, {64, 256, 128}, {64, 128, 10}},
          3,
          60000 / (2 * 64)};
}

Workload DistilGpt2() {
  Workload workload = {{}, 5, 1};
  for (int layer = 0; layer < 6; ++layer) {
    for (const auto& [in, out] :
         {std::pair{768, 2304}, {768, 768}, {768, 3072}, {3072, 768}}) {
      workload.layers.push_back({512, in, out});
    }
    // Each of the 48 heads has two products, for 64 queries that see 64 keys
    // and for 64 that see 128.
    for (const auto& [in, out] :
         {std::pair{64, 64}, {64, 64}, {64, 128}, {128, 64}}) {
      workload.layers.push_back(
          {.rows = 64, .in = in, .out = out, .repeats = 48});
    }
  }
  // The output projection's weight is stored transposed, which gives it the
  // same three products as a layer with this shape.
  workload.layers.push_back({512, 50257, 768});
  return workload;
}

// Like ranks, the threads wait for each other at the end of a sample.
void Run(Workload workload, std::barrier<>& both, bool prints) {
  both.arrive_and_wait();
  for (int sample = 0; sample < workload.samples; ++sample) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < workload.steps_per_sample; ++step) {
      for (Layer& layer : workload.layers) {
        for (int i = 0; i < layer.repeats; ++i) layer.Forward();
      }
      for (auto layer = workload.layers.rbegin();
           layer != workload.layers.rend(); ++layer) {
        for (int i = 0; i < layer->repeats; ++i) layer->Backward();
      }
    }
    both.arrive_and_wait();
    const std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    if (prints) std::cout << time.count() << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view model = argc == 2 ? argv[1] : "";
  if (model != "mlp" && model != "gpt2") {
    std::cerr << "Usage: matrix_products mlp|gpt2\n";
    return 1;
  }
  // Use the same memory as the examples: aligned, and on huge pages.
  using tandem::allocator::CachingAllocator;
  const auto memory =
      tandem::allocator::MemoryResource::Create(
          CachingAllocator::Create(tandem::Device::Cpu()).value())
          .value();
  std::pmr::set_default_resource(memory.get());
  const auto make = model == "mlp" ? Mlp : DistilGpt2;
  std::barrier both(2);
  const std::jthread other(Run, make(), std::ref(both), false);
  Run(make(), both, true);
}
