#ifndef TANDEM_EXAMPLES_GPT2_MODEL_H_
#define TANDEM_EXAMPLES_GPT2_MODEL_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/autograd/nn.h"

namespace example {

// The shape and the options of a GPT-2 model. The defaults are those of
// Transformers, which are the smallest GPT-2's.
struct Config {
  int64_t vocabulary = 50257;
  int64_t positions = 1024;  // The longest context.
  int64_t width = 768;
  int64_t hidden_width = 3072;  // Of the perceptron in each layer.
  int64_t heads = 12;
  int64_t layers = 12;
  double epsilon = 1e-5;  // Of LayerNorm.
  tandem::autograd::Variable (*activation)(const tandem::autograd::Variable&) =
      tandem::autograd::nn::GeluTanh;

  // Whether the output projection is the table of token embeddings.
  bool ties_embeddings = true;

  // Whether attention scores are divided by the square root of a head's width,
  // and whether by the layer's number, counted from 1.
  bool scales_by_width = true;
  bool scales_by_layer = false;
};

// The dropout of one forward pass. The default is none.
struct Dropout {
  double probability = 0;
  tandem::autograd::nn::Generator generator{0};
};

// GPT-2. Its parameters have the names and shapes that Transformers gives them.
// Copies share the parameters.
class Gpt2 {
 public:
  using Variable = tandem::autograd::Variable;

  // Returns the name and the shape of each parameter, in the order of their
  // use.
  static std::vector<std::pair<std::string, tandem::Dims>> ShapesOf(
      const Config& config);

  // Allocates the parameters, and leaves their elements for the caller to set.
  static absl::StatusOr<Gpt2> Allocate(const Config& config,
                                       const tandem::Allocator& allocator);

  const Config& config() const { return config_; }
  const tandem::autograd::nn::NamedParameters& parameters() const {
    return parameters_;
  }

  // Returns the mean loss of predicting each token of `sequences` from those
  // before it. `sequences` is int64 [batch, context + 1].
  Variable Loss(const tandem::Tensor& sequences, const Dropout& dropout) const;

  // Returns the logits of the token that follows `tokens`, which is int64
  // [1, length].
  Variable NextLogits(const tandem::Tensor& tokens) const;

 private:
  // Maps tokens [batch, length] to features [batch, length, width].
  Variable Features(const tandem::Tensor& tokens, const Dropout& dropout) const;

  Variable OutputWeight() const;

  Config config_;
  tandem::autograd::nn::NamedParameters parameters_;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_GPT2_MODEL_H_
