#include "tandem/examples/gpt2/model.h"

#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "tandem/core/status.h"

namespace example {
namespace {

namespace nn = tandem::autograd::nn;
using tandem::Tensor;
using tandem::autograd::Variable;

std::string LayerPrefix(int64_t layer) {
  return absl::StrCat("transformer.h.", layer, ".");
}

}  // namespace

std::vector<std::pair<std::string, tandem::Dims>> Gpt2::ShapesOf(
    const Config& config) {
  std::vector<std::pair<std::string, tandem::Dims>> shapes;
  const auto add = [&](const std::string& name, const tandem::Dims& shape) {
    shapes.emplace_back(name, shape);
  };
  const auto add_with_bias = [&](const std::string& name,
                                 const tandem::Dims& shape) {
    add(name + ".weight", shape);
    add(name + ".bias", {shape.back()});
  };
  const int64_t width = config.width;
  add("transformer.wte.weight", {config.vocabulary, width});
  add("transformer.wpe.weight", {config.positions, width});
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = LayerPrefix(layer);
    add_with_bias(prefix + "ln_1", {width});
    add_with_bias(prefix + "attn.c_attn", {width, 3 * width});
    add_with_bias(prefix + "attn.c_proj", {width, width});
    add_with_bias(prefix + "ln_2", {width});
    add_with_bias(prefix + "mlp.c_fc", {width, config.hidden_width});
    add_with_bias(prefix + "mlp.c_proj", {config.hidden_width, width});
  }
  add_with_bias("transformer.ln_f", {width});
  if (!config.ties_embeddings) {
    add("lm_head.weight", {config.vocabulary, width});
  }
  return shapes;
}

absl::StatusOr<Gpt2> Gpt2::Allocate(const Config& config,
                                    const tandem::Allocator& allocator) {
  Gpt2 model;
  model.config_ = config;
  for (const auto& [name, shape] : ShapesOf(config)) {
    TANDEM_ASSIGN_OR_RETURN(
        const Tensor value,
        Tensor::Empty(shape, tandem::DType::kFloat32, allocator));
    TANDEM_RETURN_IF_ERROR(model.parameters_.Add(name, value));
  }
  return model;
}

// No step needs an error check: an operation that fails returns a Variable that
// carries the error on to Backward, or to status().
Variable Gpt2::Features(const Tensor& tokens, const Dropout& dropout) const {
  const nn::NamedParameters& p = parameters_;
  const auto linear = [&](const std::string& name, const Variable& x) {
    return nn::Linear(x, p[name + ".weight"], p[name + ".bias"],
                      nn::WeightLayout::kInByOut);
  };
  const auto norm = [&](const std::string& name, const Variable& x) {
    return nn::LayerNorm(x, p[name + ".weight"], p[name + ".bias"],
                         config_.epsilon);
  };
  const auto drop = [&](const Variable& x) {
    return nn::Dropout(x, dropout.probability, dropout.generator);
  };
  const int64_t width = config_.width;

  Variable x =
      drop(Embedding(p["transformer.wte.weight"], tokens) +
           Slice(p["transformer.wpe.weight"], 0, 0, tokens.shape()[1]));
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    const std::string prefix = LayerPrefix(layer);
    const Variable qkv =
        linear(prefix + "attn.c_attn", norm(prefix + "ln_1", x));
    const double divisor =
        (config_.scales_by_width ? std::sqrt(width / config_.heads) : 1) *
        (config_.scales_by_layer ? layer + 1 : 1);
    const Variable attended = nn::CausalAttention(
        Slice(qkv, -1, 0, width), Slice(qkv, -1, width, 2 * width),
        Slice(qkv, -1, 2 * width, 3 * width),
        {.heads = config_.heads,
         .scale = 1 / divisor,
         .dropout = dropout.probability,
         .generator = dropout.generator});
    x = x + drop(linear(prefix + "attn.c_proj", attended));

    const Variable hidden =
        linear(prefix + "mlp.c_fc", norm(prefix + "ln_2", x));
    x = x + drop(linear(prefix + "mlp.c_proj", config_.activation(hidden)));
  }
  return norm("transformer.ln_f", x);
}

Variable Gpt2::OutputWeight() const {
  return parameters_[config_.ties_embeddings ? "transformer.wte.weight"
                                             : "lm_head.weight"];
}

Variable Gpt2::Loss(const Tensor& sequences, const Dropout& dropout) const {
  const int64_t context = sequences.shape()[1] - 1;
  return nn::LinearCrossEntropy(
      Features(*sequences.Slice(1, 0, context), dropout), OutputWeight(),
      *sequences.Slice(1, 1, context + 1));
}

Variable Gpt2::NextLogits(const Tensor& tokens) const {
  const int64_t length = tokens.shape()[1];
  return nn::Linear(Slice(Features(tokens, {}), 1, length - 1, length),
                    OutputWeight());
}

}  // namespace example
