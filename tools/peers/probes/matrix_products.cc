// Measures the lower bound on an epoch of //examples/train: its matrix products
// and nothing else, computed by the library that it uses (oneDNN). Two threads
// stand in for the two ranks. It prints the seconds that each epoch took.

#include <oneapi/dnnl/dnnl.h>

#include <chrono>
#include <iostream>
#include <memory_resource>
#include <thread>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/allocator/memory_resource.h"

namespace {

// As in the example: the two ranks share Fashion-MNIST's 60,000 training
// images, in batches of 64.
constexpr int kBatch = 64;
constexpr int kSteps = 60000 / (2 * kBatch);
constexpr int kEpochs = 3;

using Matrix = std::pmr::vector<float>;

// The matrices of one linear layer, y = x * w, and the gradients dx and dw.
// Their values do not matter, so y also stands in for its own gradient.
struct Layer {
  Layer(int in, int out) : inputs(in), outputs(out) {}

  int inputs;
  int outputs;
  Matrix x = Matrix(kBatch * inputs, 0.5F);
  Matrix w = Matrix(inputs * outputs, 0.25F);
  Matrix y = Matrix(kBatch * outputs, 0.F);
  Matrix dx = x;
  Matrix dw = w;
};

// Computes the forward and backward products of every step of each epoch, and
// prints each epoch's seconds if `prints` is set.
void RunEpochs(bool prints) {
  std::vector<Layer> layers = {{784, 256}, {256, 128}, {128, 10}};
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
      for (auto& [k, n, x, w, y, dx, dw] : layers) {
        dnnl_sgemm('N', 'N', kBatch, n, k, 1, x.data(), k, w.data(), n, 0,
                   y.data(), n);
      }
      for (size_t i = layers.size(); i-- > 0;) {
        auto& [k, n, x, w, y, dx, dw] = layers[i];
        dnnl_sgemm('T', 'N', k, n, kBatch, 1, x.data(), k, y.data(), n, 0,
                   dw.data(), n);
        if (i == 0) continue;  // The images need no gradient.
        dnnl_sgemm('N', 'T', kBatch, k, n, 1, y.data(), n, w.data(), n, 0,
                   dx.data(), k);
      }
    }
    const std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    if (prints) std::cout << time.count() << '\n';
  }
}

}  // namespace

int main() {
  // Use the same memory as the example: aligned, and on huge pages.
  using tandem::allocator::CachingAllocator;
  const auto memory =
      tandem::allocator::MemoryResource::Create(
          CachingAllocator::Create(tandem::Device::Cpu()).value())
          .value();
  std::pmr::set_default_resource(memory.get());
  const std::jthread other(RunEpochs, false);
  RunEpochs(true);
}
