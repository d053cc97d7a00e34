// Implements Sgd of autograd/optimizers.h.

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "tandem/autograd/ops/op_context.h"
#include "tandem/autograd/optim/optimizer_access.h"
#include "tandem/autograd/optimizers.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd {
namespace {

// Sets out = a + b, for two scaled tensors of the type of `out`.
//
// Combine rounds the scales and the products to that type. A scale above 1
// could then overflow a product whose sum fits, and a tiny scale could become
// zero. On the host, such rare scales take a slower loop in a wider type.
absl::Status AddTerms(const Tensor& out, kernels::Term a, kernels::Term b,
                      const Stream& stream) {
  const auto is_ordinary = [](double scale) {
    return std::abs(scale) <= 1 &&
           std::abs(scale) >= std::numeric_limits<float>::min();
  };
  if ((is_ordinary(a.scale) && is_ordinary(b.scale)) ||
      !stream.device().has_host_memory()) {
    return kernels::CombineUnchecked(out, {a, b}, 0, stream);
  }
  const auto kernel = [alpha = a.scale, beta = b.scale](
                          const Tensor& sum, const Tensor& x, const Tensor& y) {
    VisitFloatType(sum, [&]<typename T>(std::type_identity<T>) {
      // On x86-64 and 64-bit Arm Linux, long double has the wider exponent that
      // float64 needs here.
      // NOLINTBEGIN(google-runtime-float)
      using Wide =
          std::conditional_t<std::is_same_v<T, float>, double, long double>;
      // NOLINTEND(google-runtime-float)
      ForEachRow<T, 3>({&sum, &x, &y}, [&](const auto& rows, int64_t length) {
        const auto& [to, left, right] = rows;
        for (int64_t i = 0; i < length; ++i) {
          to[i] = Wide{alpha} * left[i] + Wide{beta} * right[i];
        }
      });
    });
  };
  return RunOnHost(stream, kernel, out, a.tensor, b.tensor);
}

}  // namespace

Sgd::Sgd(Variables parameters, const SgdOptions& options)
    : Optimizer("Sgd", std::move(parameters), options.learning_rate),
      options_(options) {}

absl::Status Sgd::CheckOptions() const {
  TANDEM_RETURN_IF_ERROR(CheckRange("the momentum", options_.momentum));
  return CheckRange("the weight decay", options_.weight_decay);
}

// The state is the velocity, or nothing if there is no momentum.
absl::StatusOr<std::vector<Tensor>> Sgd::NewState(const Tensor& value) const {
  if (options_.momentum == 0) return std::vector<Tensor>();
  TANDEM_ASSIGN_OR_RETURN(
      Tensor velocity,
      OpContext::Of(value).Full(value.shape(), value.dtype(), 0));
  return std::vector{std::move(velocity)};
}

absl::Status Sgd::Update(const Tensor& value, const Tensor& grad,
                         absl::Span<const Tensor> state) const {
  const Stream stream = value.storage().stream();
  const double rate = learning_rate();
  const auto& [ignored, momentum, decay, nesterov] = options_;
  Tensor decayed_grad = grad;
  if (decay != 0) {
    // Add the decay to the gradient. Scaling the value by 1 - rate * decay
    // instead would round a small decay away.
    TANDEM_ASSIGN_OR_RETURN(decayed_grad, OpContext::Of(value).NewLike(value));
    TANDEM_RETURN_IF_ERROR(
        AddTerms(decayed_grad, {1, grad}, {decay, value}, stream));
  }
  // The velocity, which without momentum is just the gradient.
  const Tensor& velocity = momentum == 0 ? decayed_grad : state[0];
  if (momentum != 0) {
    TANDEM_RETURN_IF_ERROR(
        AddTerms(velocity, {momentum, velocity}, {1, decayed_grad}, stream));
  }
  if (rate == 0) return absl::OkStatus();
  if (momentum == 0 || !nesterov) {
    return AddTerms(value, {1, value}, {-rate, velocity}, stream);
  }
  // Sum Nesterov's two terms before they meet the value, which either alone
  // could overflow. Scaling them by at most a half keeps their sum in range.
  const double early_rate = std::min(rate, 0.5);
  TANDEM_ASSIGN_OR_RETURN(const Tensor step,
                          OpContext::Of(value).NewLike(value));
  TANDEM_RETURN_IF_ERROR(AddTerms(step, {early_rate, decayed_grad},
                                  {early_rate * momentum, velocity}, stream));
  return AddTerms(value, {1, value}, {-rate / early_rate, step}, stream);
}

}  // namespace tandem::autograd
