// The layers of a neural network, like torch.nn.functional. The rules at the
// top of ops.h apply, and none of these works on a GPU. docs/guides/layers.md
// is the guide.
//
// In float32 each is a fused kernel. What the comments say of memory holds for
// that kernel: float64, and a pass that creates a graph, compose the same
// function from the operations of ops.h.

#ifndef TANDEM_AUTOGRAD_NN_H_
#define TANDEM_AUTOGRAD_NN_H_

#include <cstdint>
#include <optional>

#include "tandem/autograd/autograd.h"          // IWYU pragma: export
#include "tandem/autograd/generator.h"         // IWYU pragma: export
#include "tandem/autograd/named_parameters.h"  // IWYU pragma: export

namespace tandem::autograd::nn {

// The shape of a weight that maps `in` features to `out`.
enum class WeightLayout {
  kOutByIn,  // [out, in], as in PyTorch's Linear.
  kInByOut,  // [in, out], as in MatMul and GPT-2.
};

// Returns `x`, which is [..., in], times `weight`, plus `bias`, which is [out].
// The result is [..., out].
Variable Linear(const Variable& x, const Variable& weight,
                const std::optional<Variable>& bias = {},
                WeightLayout layout = WeightLayout::kOutByIn);

// Returns (x - mean) / sqrt(variance + epsilon) * weight + bias, with the mean
// and the variance taken over the last dimension. `x` is [..., width], and
// `weight` and `bias` are [width].
Variable LayerNorm(const Variable& x, const Variable& weight,
                   const std::optional<Variable>& bias = {},
                   double epsilon = 1e-5);

// Returns x / sqrt(mean(x * x) + epsilon) * weight, with shapes as in
// LayerNorm.
Variable RmsNorm(const Variable& x, const Variable& weight,
                 double epsilon = 1e-6);

// Returns the approximation of Gelu by a hyperbolic tangent, which GPT-2 uses.
Variable GeluTanh(const Variable& x);

// Sets each element to zero with `probability`, and divides the others by
// 1 - probability. It takes one key from `generator`, and stores no mask. With
// a probability of 0, as for evaluation, it returns `x` and takes no key.
Variable Dropout(const Variable& x, double probability,
                 const Generator& generator);

struct AttentionOptions {
  int64_t heads = 1;

  // The factor of the scores. By default, 1 / sqrt(the width of a head).
  std::optional<double> scale;

  // The probability of dropping an attention weight. It needs `generator`.
  double dropout = 0;
  std::optional<Generator> generator;
};

// Returns multi-head attention in which each position sees only itself and the
// earlier ones. The operands and the result are [batch, length, width], with
// the heads side by side in the last dimension. The operands may be slices of
// one projection, which costs no copy.
//
// `keys` and `values` have one shape. `queries` may be shorter, and then stands
// for the last positions, as when the keys come from a cache.
//
// It saves only its operands, and each thread holds the scores of 64 queries at
// a time.
Variable CausalAttention(const Variable& queries, const Variable& keys,
                         const Variable& values,
                         const AttentionOptions& options = {});

// Returns CrossEntropy(Linear(x, weight), labels, ignored), where `weight` is
// [classes, width]. It holds either one tensor of the logits' size, or one of
// the weight's size and the logits of 256 rows, whichever is less.
//
// It does part of the backward step's work at once. So call it in a NoGradScope
// if no Backward follows.
Variable LinearCrossEntropy(const Variable& x, const Variable& weight,
                            const Tensor& labels,
                            std::optional<int64_t> ignored = {});

}  // namespace tandem::autograd::nn

#endif  // TANDEM_AUTOGRAD_NN_H_
