// Trains a small transformer that uses every differentiable operation, for
// comparison with PyTorch. For each element type and device it prints one line
// of JSON with the initial weights, the tokens, the first step's gradients and
// the loss of each step. language_model.py repeats the training in PyTorch from
// those weights, and compares.

#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <string>

#include "nlohmann/json.hpp"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/testing/helpers.h"

namespace tandem::test {
namespace {

// The vocabulary's size, the sequences in a batch, the tokens in a sequence,
// and the model's dimensions. language_model.py must use the same values.
constexpr int64_t kWords = 23;
constexpr int64_t kBatch = 3;
constexpr int64_t kLength = 7;
constexpr int64_t kWidth = 16;
constexpr int64_t kHeads = 4;
constexpr int kLayers = 2;

using Weights = std::map<std::string, Variable>;

// Normalises the last dimension of `x`, and scales it by `gain`, with no bias.
Variable LayerNorm(const Variable& x, const Variable& gain) {
  const Variable centred = x - Mean(x, {-1}, /*keep_dims=*/true);
  return centred /
         Sqrt(Mean(Pow(centred, 2), {-1}, /*keep_dims=*/true) + 1e-5) * gain;
}

// Computes multi-head self-attention on `x`, of shape [kBatch, kLength,
// kWidth]. `qkv` projects it to queries, keys and values, and `mask` is added
// to the scores.
Variable Attend(const Variable& x, const Variable& qkv, const Variable& mask) {
  const Variable all = MatMul(x, qkv);
  const auto heads = [&](int part) {
    return Transpose(Reshape(Slice(all, -1, part * kWidth, (part + 1) * kWidth),
                             {kBatch, kLength, kHeads, -1}),
                     1, 2);
  };
  // The divisor is the square root of a head's width, kWidth / kHeads.
  const Variable scores = MatMul(heads(0), Transpose(heads(1))) / 2 + mask;
  return Reshape(Transpose(MatMul(Softmax(scores), heads(2)), 1, 2), x.shape());
}

// Returns the loss of predicting each next token of `tokens`, which has the
// shape [kBatch, kLength + 1]. The mix of activations and the two extra terms
// of the loss are there only to exercise more operations.
Variable Loss(const Weights& w, const Tensor& tokens, const Variable& mask) {
  Variable x = Embedding(w.at("words"), *tokens.Slice(1, 0, kLength)) +
               Expand(w.at("positions"), {kBatch, kLength, kWidth});
  for (int layer = 0; layer < kLayers; ++layer) {
    const auto weight_of = [&w, layer](const char* name) {
      return w.at(name + std::to_string(layer));
    };
    x = x + Attend(LayerNorm(x, weight_of("gain")), weight_of("qkv"), mask);
    x = autograd::Checkpoint(
        [weight_of](const Variable& in) {
          const Variable h = MatMul(in, weight_of("up"));
          const Variable mixed = autograd::Concatenate(
              {Gelu(h), Silu(h) * Sigmoid(h), Relu(h) - Tanh(h)}, -1);
          return in + MatMul(mixed, weight_of("down"));
        },
        x);
  }
  const Variable logits = MatMul(x, Transpose(w.at("words")));
  const Variable normaliser = Log(Sum(Exp(logits), {-1}));
  return CrossEntropy(logits, *tokens.Slice(1, 1, kLength + 1), /*ignored=*/0) +
         1e-2 * Mean(normaliser * normaliser) -
         1e-4 * Sum(LogSoftmax(logits, 1));
}

// Trains for five steps of Adam with elements of type T on the device of
// `allocator`, and prints the line of JSON.
template <typename T>
absl::Status TrainAndReport(const Allocator& allocator) {
  std::mt19937 random(0);
  std::map<std::string, Dims> shapes = {{"words", {kWords, kWidth}},
                                        {"positions", {kLength, kWidth}}};
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string number = std::to_string(layer);
    shapes["gain" + number] = {kWidth};
    shapes["qkv" + number] = {kWidth, 3 * kWidth};
    shapes["up" + number] = {kWidth, 2 * kWidth};
    shapes["down" + number] = {6 * kWidth, kWidth};
  }
  nlohmann::json report = {{"dtype", NameOf(DTypeOf<T>())},
                           {"device", allocator.device().name()}};
  Weights weights;
  Variables parameters;
  for (const auto& [name, shape] : shapes) {
    const Variable drawn =
        Variable::Constant(Random<T>(shape, random, allocator));
    parameters.push_back(weights[name] =
                             Variable::Parameter((drawn * 0.4).value(), name));
    report["weights"][name] = {{"shape", shape},
                               {"values", Values(weights[name])}};
  }
  std::vector<int64_t> words(kBatch * (kLength + 1));
  for (int64_t& word : words) word = static_cast<int64_t>(random() % kWords);
  // Include the target that the loss ignores.
  words[3] = 0;
  report["tokens"] = words;
  std::vector<T> causal_mask(kLength * kLength);
  for (int64_t i = 0; i < std::ssize(causal_mask); ++i) {
    causal_mask[i] = i % kLength > i / kLength ? -INFINITY : 0;
  }

  autograd::Adam adam(parameters, {.learning_rate = 0.01});
  for (int step = 0; step < 5; ++step) {
    const Variable loss =
        Loss(weights, TensorOf({kBatch, kLength + 1}, words),
             Variable::Constant(
                 TensorOf({kLength, kLength}, causal_mask, allocator)));
    TANDEM_RETURN_IF_ERROR(Backward(loss));
    report["losses"].push_back(Values(loss)[0]);
    for (const auto& [name, weight] : weights) {
      if (step == 0) report["weights"][name]["gradient"] = Grad(weight);
    }
    TANDEM_RETURN_IF_ERROR(adam.Step());
    adam.ClearGrads();
  }
  std::cout << report << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace tandem::test

int main() {
  absl::Status status;
  for (const tandem::Device& device :
       {tandem::Device::Cpu(), tandem::Device::HostStreams()}) {
    const auto allocator =
        tandem::allocator::CachingAllocator::Create(device).value();
    status.Update(tandem::test::TrainAndReport<float>(allocator));
    status.Update(tandem::test::TrainAndReport<double>(allocator));
  }
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
