// LayerNorm and RmsNorm of autograd/nn.h. The operands are x, the weight, and
// the bias if there is one.

#include "tandem/core/kernels/nn/normalization.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "tandem/autograd/nn.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/core/kernels/cpu/elementwise.h"

namespace tandem::autograd::nn {
namespace {

// The gradients of the weight and the bias are summed in blocks of this many
// rows, so that their rounding does not depend on the threads.
constexpr int64_t kRowsPerBlock = 64;

struct NormOptions {
  kernels::Normalization For(const FusedOp::Tensors& t) const {
    return {.width = static_cast<size_t>(t.operands[1].numel()),
            .subtracts_mean = subtracts_mean,
            .epsilon = static_cast<float>(epsilon),
            .weight = t.operand(1),
            .bias = t.operands.size() > 2 ? t.operand(2) : nullptr};
  }

  bool subtracts_mean;
  double epsilon;
};

absl::Status NormForward(NormOptions options, const FusedOp::Tensors& t) {
  const kernels::Normalization norm = options.For(t);
  const int64_t width = t.operands[1].numel();
  kernels::ParallelFor(t.operands[0].numel() / width, kernels::GrainFor(width),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; ++row) {
                           Normalize(norm, t.operand(0) + row * width,
                                     t.output() + row * width);
                         }
                       });
  return absl::OkStatus();
}

absl::Status NormBackward(NormOptions options, const FusedOp::Tensors& t) {
  const kernels::Normalization norm = options.For(t);
  const int64_t width = t.operands[1].numel();
  const int64_t rows = t.operands[0].numel() / width;
  const int64_t blocks = rows / kRowsPerBlock + 1;
  // For each block, the gradient of the weight and then that of the bias.
  std::vector<float> sums(blocks * 2 * width);
  kernels::ParallelFor(
      rows, kRowsPerBlock * kernels::GrainFor(kRowsPerBlock * width),
      [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          float* const sum = &sums[row / kRowsPerBlock * 2 * width];
          NormalizeBackward(norm, t.operand(0) + row * width,
                            t.gradient() + row * width,
                            t.output(0) + row * width, sum, sum + width);
        }
      });
  for (int64_t block = 1; block < blocks; ++block) {
    kernels::Linear(1, sums.data(), 1, &sums[block * 2 * width], sums.data(),
                    2 * width);
  }
  std::copy_n(sums.data(), width, t.output(1));
  if (norm.bias != nullptr) std::copy_n(&sums[width], width, t.output(2));
  return absl::OkStatus();
}

Variable ComposedNorm(NormOptions options, absl::Span<const Variable> in) {
  const auto mean = [](const Variable& x) {
    return Mean(x, {-1}, /*keep_dims=*/true);
  };
  const Variable x = options.subtracts_mean ? in[0] - mean(in[0]) : in[0];
  const Variable y = x / Sqrt(mean(x * x) + options.epsilon) * in[1];
  return in.size() > 2 ? y + in[2] : y;
}

absl::Status CheckNorm(NormOptions options, const Variables& operands) {
  if (!(options.epsilon >= 0 && std::isfinite(options.epsilon))) {
    return InvalidArgument("epsilon must be finite and at least 0, and is %g",
                           options.epsilon);
  }
  const Tensor& x = operands[0].value();
  for (size_t i = 1; i < operands.size(); ++i) {
    const Tensor& vector = operands[i].value();
    if (x.ndim() > 0 && vector.shape() == x.shape().last(1) &&
        vector.numel() > 0) {
      continue;
    }
    return InvalidArgument(
        "%s and the %s %s do not fit as [..., width] and [width], with a width "
        "of at least 1",
        x.Describe(), i == 1 ? "weight" : "bias", vector.Describe());
  }
  return absl::OkStatus();
}

Variable Norm(const char* name, NormOptions options,
              const Variables& operands) {
  const Operation checked(name, AddressesOf(operands));
  if (const absl::Status fits = CheckNorm(options, operands); !fits.ok()) {
    return checked.Fail(fits);
  }
  return FusedOp{.name = name,
                 .shape = ShapeOf(operands[0]),
                 .forward = std::bind_front(NormForward, options),
                 .backward = std::bind_front(NormBackward, options),
                 .composed = std::bind_front(ComposedNorm, options)}
      .Run(operands);
}

}  // namespace

Variable LayerNorm(const Variable& x, const Variable& weight,
                   const std::optional<Variable>& bias, double epsilon) {
  return Norm("LayerNorm", {.subtracts_mean = true, .epsilon = epsilon},
              bias ? Variables{x, weight, *bias} : Variables{x, weight});
}

Variable RmsNorm(const Variable& x, const Variable& weight, double epsilon) {
  return Norm("RmsNorm", {.subtracts_mean = false, .epsilon = epsilon},
              {x, weight});
}

}  // namespace tandem::autograd::nn
