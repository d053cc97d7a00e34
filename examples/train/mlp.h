#ifndef TANDEM_EXAMPLES_TRAIN_MLP_H_
#define TANDEM_EXAMPLES_TRAIN_MLP_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "absl/types/span.h"
#include "tandem/autograd/nn.h"
#include "tandem/core/status.h"

namespace example {

// A multilayer perceptron, with ReLU between its layers.
//
// Tandem has no counterpart of torch.nn.Module. A model is a list of parameters
// and a function of them. A Variable is a tensor that records its history for
// Backward; Variables are handles, so a copy of an Mlp shares its parameters.
struct Mlp {
  using Variable = tandem::autograd::Variable;

  // Creates a model whose layer i maps widths[i] features to widths[i + 1]. The
  // weights get He initialisation, and the biases are zero. `allocator` must be
  // on the CPU.
  static absl::StatusOr<Mlp> Create(absl::Span<const int64_t> widths,
                                    std::mt19937_64& random,
                                    const tandem::Allocator& allocator) {
    using tandem::DType;
    using tandem::Tensor;
    Mlp model;
    for (size_t i = 0; i + 1 < widths.size(); ++i) {
      TANDEM_ASSIGN_OR_RETURN(const Tensor weights,
                              Tensor::Empty({widths[i], widths[i + 1]},
                                            DType::kFloat32, allocator));
      TANDEM_ASSIGN_OR_RETURN(
          const Tensor bias,
          Tensor::Zeros({widths[i + 1]}, DType::kFloat32, allocator));
      std::normal_distribution<float> draw(0, std::sqrt(2.0F / widths[i]));
      std::generate_n(weights.data<float>(), weights.numel(),
                      [&] { return draw(random); });
      model.parameters.push_back(Variable::Parameter(weights));
      model.parameters.push_back(Variable::Parameter(bias));
    }
    return model;
  }

  // Runs the forward pass, from [n, first width] to [n, last width]. No step
  // needs an error check: an operation that fails returns a Variable that
  // carries the error on to Backward, or to status().
  Variable operator()(const tandem::Tensor& inputs) const {
    return (*this)(Variable::Constant(inputs));
  }
  Variable operator()(Variable x) const {
    namespace nn = tandem::autograd::nn;
    for (size_t i = 0; i < parameters.size(); i += 2) {
      if (i > 0) x = Relu(x);
      x = nn::Linear(x, parameters[i], parameters[i + 1],
                     nn::WeightLayout::kInByOut);
    }
    return x;
  }

  std::vector<Variable> parameters;  // Each layer's weights, then its bias.
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_TRAIN_MLP_H_
