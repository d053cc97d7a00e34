// Implements autograd/optimizers.h.

#include "tandem/autograd/optimizers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/autograd/optim/shared_memory.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd {
namespace {

// Fails unless 0 <= `value` < `limit`, and so for a NaN.
absl::Status CheckRange(
    const char* name, double value,
    double limit = std::numeric_limits<double>::infinity()) {
  if (value >= 0 && value < limit) return absl::OkStatus();
  return InvalidArgument("%s must be at least 0 and less than %g, and is %g",
                         name, limit, value);
}

// Fails unless there is one entry of `gradients` for each parameter, and each
// gradient has its parameter's shape, type and device.
absl::Status CheckGradients(const Variables& parameters,
                            absl::Span<const std::optional<Tensor>> gradients) {
  if (gradients.size() != parameters.size()) {
    return InvalidArgument("there are %d gradients for %d parameters",
                           gradients.size(), parameters.size());
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!gradients[i]) continue;
    TANDEM_RETURN_IF_ERROR(Annotate(
        CheckGradient(Variable::Constant(*gradients[i]), parameters[i].value()),
        parameters[i].edge().node->name()));
  }
  return absl::OkStatus();
}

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

// Makes one Adam step on one parameter, in place. `mean` and `square` are the
// moving averages of the gradient and of its square. `steps` has one element,
// which counts this parameter's updates, for the bias correction.
template <typename T>
void AdamKernel(const AdamOptions& options, const Tensor& value,
                const Tensor& grad, const Tensor& mean, const Tensor& square,
                const Tensor& steps) {
  const double step = ++*steps.data<double>();
  const bool is_decoupled = options.decouple_weight_decay;
  const kernels::AdamCoefficients coefficients = {
      .decay = is_decoupled ? 0 : options.weight_decay,
      .beta1 = options.beta1,
      .beta2 = options.beta2,
      .value_scale =
          is_decoupled ? 1 - options.learning_rate * options.weight_decay : 1,
      .rate = options.learning_rate / (1 - std::pow(options.beta1, step)),
      .root_scale = 1 / std::sqrt(1 - std::pow(options.beta2, step)),
      .epsilon = options.epsilon};
  ForEachRow<T, 4>(
      {&value, &grad, &mean, &square}, [&](const auto& rows, int64_t length) {
        const auto& [w, g, m, v] = rows;
        // The averages are contiguous. A strided value or gradient goes one
        // element at a time.
        const int64_t run = w.stride == 1 && g.stride == 1 ? length : 1;
        for (int64_t i = 0; i < length; i += run) {
          kernels::AdamStep(coefficients, &g[i], &m[i], &v[i], &w[i], run);
        }
      });
}

}  // namespace

Optimizer::Optimizer(const char* name, Variables parameters,
                     double learning_rate)
    : name_(name),
      parameters_(std::move(parameters)),
      learning_rate_(learning_rate),
      parameters_status_(CheckParameters(parameters_)) {}

absl::Status Optimizer::Prepare() {
  TANDEM_RETURN_IF_ERROR(parameters_status_);
  TANDEM_RETURN_IF_ERROR(CheckRange("the learning rate", learning_rate_));
  TANDEM_RETURN_IF_ERROR(CheckOptions());
  while (states_.size() < parameters_.size()) {
    TANDEM_ASSIGN_OR_RETURN(std::vector<Tensor> state,
                            NewState(parameters_[states_.size()].value()));
    states_.push_back(std::move(state));
  }
  if (shared_memory_ != nullptr) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(
      internal::SharedMemory found,
      internal::SharedMemory::Find(parameters_, states_, IsLinear(),
                                   DecaysWeights()));
  shared_memory_ = std::make_shared<internal::SharedMemory>(std::move(found));
  return absl::OkStatus();
}

absl::Status Optimizer::Step() {
  std::vector<std::optional<Tensor>> gradients;
  gradients.reserve(parameters_.size());
  for (const Variable& parameter : parameters_) {
    gradients.push_back(parameter.grad());
  }
  return Step(gradients);
}

absl::Status Optimizer::Step(
    absl::Span<const std::optional<Tensor>> gradients) {
  TANDEM_RETURN_IF_ERROR(Annotate(Prepare(), name_));
  TANDEM_RETURN_IF_ERROR(
      Annotate(CheckGradients(parameters_, gradients), name_));
  const auto separate = shared_memory_->Separate(gradients);
  TANDEM_RETURN_IF_ERROR(Annotate(separate.status(), name_));
  if (separate->has_value()) gradients = **separate;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const std::optional<Tensor>& grad = gradients[i];
    if (!grad) continue;
    const Tensor& value = parameters_[i].value();
    const Stream stream = value.storage().stream();
    OpContext{stream}.WaitAndRecordUse(*grad);
    value.MarkChanged();
    TANDEM_RETURN_IF_ERROR(Annotate(Update(value, *grad, states_[i]), name_));
  }
  return absl::OkStatus();
}

void Optimizer::ClearGrads() {
  for (const Variable& parameter : parameters_) parameter.ClearGrad();
}

absl::StatusOr<std::vector<Tensor>> Optimizer::state() {
  TANDEM_RETURN_IF_ERROR(Annotate(Prepare(), name_));
  std::vector<Tensor> all;
  for (const std::vector<Tensor>& each : states_) {
    all.insert(all.end(), each.begin(), each.end());
  }
  return all;
}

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

Adam::Adam(Variables parameters, const AdamOptions& options)
    : Optimizer("Adam", std::move(parameters), options.learning_rate),
      options_(options) {}

absl::Status Adam::CheckOptions() const {
  TANDEM_RETURN_IF_ERROR(CheckRange("beta1", options_.beta1, 1));
  TANDEM_RETURN_IF_ERROR(CheckRange("beta2", options_.beta2, 1));
  TANDEM_RETURN_IF_ERROR(CheckRange("epsilon", options_.epsilon));
  return CheckRange("the weight decay", options_.weight_decay);
}

absl::StatusOr<std::vector<Tensor>> Adam::NewState(const Tensor& value) const {
  const OpContext op_context = OpContext::Of(value);
  if (!op_context.stream.device().has_host_memory()) {
    return Unimplemented("there is no kernel for it on %s",
                         op_context.stream.device().name());
  }
  TANDEM_ASSIGN_OR_RETURN(const Tensor mean,
                          op_context.Full(value.shape(), value.dtype(), 0));
  TANDEM_ASSIGN_OR_RETURN(const Tensor square,
                          op_context.Full(value.shape(), value.dtype(), 0));
  TANDEM_ASSIGN_OR_RETURN(const Tensor steps,
                          op_context.Full({}, DType::kFloat64, 0));
  return std::vector{mean, square, steps};
}

absl::Status Adam::Update(const Tensor& value, const Tensor& grad,
                          absl::Span<const Tensor> state) const {
  AdamOptions options = options_;
  options.learning_rate = learning_rate();
  const auto kernel = [options](const Tensor& first, const auto&... rest) {
    VisitFloatType(first, [&]<typename T>(std::type_identity<T>) {
      AdamKernel<T>(options, first, rest...);
    });
  };
  return RunOnHost(value.storage().stream(), kernel, value, grad, state[0],
                   state[1], state[2]);
}

}  // namespace tandem::autograd
