// GeluTanh of autograd/nn.h.

#include <numbers>

#include "tandem/autograd/nn.h"
#include "tandem/autograd/ops/fused_activation.h"

namespace tandem::autograd::nn {
namespace {

Variable ComposedGeluTanh(const Variable& x) {
  constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return 0.5 * x * (1 + Tanh(kScale * (x + 0.044715 * Pow(x, 3))));
}

}  // namespace

Variable GeluTanh(const Variable& x) {
  return FusedActivation("GeluTanh", kernels::Activation::kGeluTanh,
                         ComposedGeluTanh, x);
}

}  // namespace tandem::autograd::nn
