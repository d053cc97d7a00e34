#include "tandem/autograd/optimizers.h"

#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd {
namespace {

absl::Status CheckRange(
    const char* name, double value,
    double limit = std::numeric_limits<double>::infinity()) {
  if (value >= 0 && value < limit) return absl::OkStatus();
  return InvalidArgument("%s must be at least 0 and less than %g, and is %g",
                         name, limit, value);
}

absl::Status CheckGradients(const Variables& parameters,
                            absl::Span<const std::optional<Tensor>> gradients) {
  if (gradients.size() != parameters.size()) {
    return InvalidArgument("there are %d gradients for %d parameters",
                           gradients.size(), parameters.size());
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!gradients[i]) continue;
    TANDEM_RETURN_IF_ERROR(CheckGradient(Variable::Constant(*gradients[i]),
                                         parameters[i].value()));
  }
  return absl::OkStatus();
}

// `steps` has one element, which counts this parameter's updates.
template <typename T>
void UpdateByAdam(const AdamOptions& options, const Tensor& value,
                  const Tensor& grad, const Tensor& mean, const Tensor& square,
                  const Tensor& steps) {
  const double step = ++*steps.data<double>();
  const T rate = options.learning_rate / (1 - std::pow(options.beta1, step));
  const T root_of_correction = std::sqrt(1 - std::pow(options.beta2, step));
  const bool is_decoupled = options.decouple_weight_decay;
  const T kept =
      is_decoupled ? 1 - options.learning_rate * options.weight_decay : 1;
  const T decay = is_decoupled ? 0 : options.weight_decay;
  const T new_mean = 1 - options.beta1;
  const T new_square = 1 - options.beta2;
  const T epsilon = options.epsilon;
  ForEachRow<T, 4>(
      {&value, &grad, &mean, &square}, [&](const auto& rows, int64_t length) {
        const auto& [w, raw, m, v] = rows;
        for (int64_t i = 0; i < length; ++i) {
          const T g = raw[i] + decay * w[i];
          m[i] += new_mean * (g - m[i]);
          v[i] += new_square * (g * g - v[i]);
          w[i] = kept * w[i] -
                 rate * m[i] / (std::sqrt(v[i]) / root_of_correction + epsilon);
        }
      });
}

}  // namespace

Optimizer::Optimizer(const char* name, Variables parameters,
                     double learning_rate)
    : name_(name),
      parameters_(std::move(parameters)),
      learning_rate_(learning_rate),
      checked_(CheckParameters(parameters_)) {}

absl::Status Optimizer::Prepare() {
  TANDEM_RETURN_IF_ERROR(checked_);
  TANDEM_RETURN_IF_ERROR(CheckRange("the learning rate", learning_rate_));
  TANDEM_RETURN_IF_ERROR(CheckOptions());
  while (states_.size() < parameters_.size()) {
    TANDEM_ASSIGN_OR_RETURN(std::vector<Tensor> state,
                            NewState(parameters_[states_.size()].value()));
    states_.push_back(std::move(state));
  }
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
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const std::optional<Tensor>& grad = gradients[i];
    if (!grad) continue;
    const Tensor& value = parameters_[i].value();
    const Stream stream = value.storage().stream();
    OpContext{stream}.Use(*grad);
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
  const auto set = [&](const Tensor& out, double kept, kernels::Term term) {
    return kernels::CombineUnchecked(out, {{kept, out}, term}, 0, stream);
  };
  const double rate = learning_rate();
  const auto& [ignored, momentum, decay, nesterov] = options_;
  Tensor slope = grad;
  if (decay != 0) {
    // Scaling the value by 1 - rate * decay would round a small decay away.
    TANDEM_ASSIGN_OR_RETURN(slope, OpContext::Of(value).NewLike(value));
    TANDEM_RETURN_IF_ERROR(kernels::CombineUnchecked(
        slope, {{1, grad}, {decay, value}}, 0, stream));
  }
  if (momentum == 0) return set(value, 1, {-rate, slope});

  const Tensor& velocity = state[0];
  TANDEM_RETURN_IF_ERROR(set(velocity, momentum, {1, slope}));
  if (!nesterov) return set(value, 1, {-rate, velocity});
  TANDEM_RETURN_IF_ERROR(set(value, 1, {-rate, slope}));
  return set(value, 1, {-rate * momentum, velocity});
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
    VisitReal(first, [&]<typename T>(std::type_identity<T>) {
      UpdateByAdam<T>(options, first, rest...);
    });
  };
  return RunOnHost(value.storage().stream(), kernel, value, grad, state[0],
                   state[1], state[2]);
}

}  // namespace tandem::autograd
