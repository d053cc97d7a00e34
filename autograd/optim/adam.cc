// Implements Adam and AdamW of autograd/optimizers.h.

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/autograd/optim/optimizer_access.h"
#include "tandem/autograd/optimizers.h"
#include "tandem/core/kernels/cpu/elementwise.h"
#include "tandem/core/kernels/parallel/rows.h"
#include "tandem/core/status.h"

namespace tandem::autograd {
namespace {

// The tensors that NewAdamState returns, by PyTorch's names for them.
constexpr std::array kAdamStateNames = {"exp_avg", "exp_avg_sq", "step"};

// The type in which a step on float32 parameters is computed.
enum class Precision { kFloat, kDouble };

// Makes one Adam step on one parameter, in place. `mean` and `square` are the
// moving averages of the gradient and of its square. `steps` has one element,
// which counts this parameter's updates, for the bias correction.
template <typename T>
void AdamKernel(const AdamOptions& options, Precision precision,
                const Tensor& value, const Tensor& grad, const Tensor& mean,
                const Tensor& square, const Tensor& steps) {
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
  void (*step_run)(const kernels::AdamCoefficients&, const T*, T*, T*, T*,
                   size_t) = kernels::AdamStep;
  if constexpr (std::is_same_v<T, float>) {
    if (precision == Precision::kFloat) step_run = kernels::AdamStepInFloat;
  }
  kernels::ForEachRowInParallel<T, 4>(
      {&value, &grad, &mean, &square}, [&](const auto& rows, int64_t length) {
        const auto& [w, g, m, v] = rows;
        // The averages are contiguous. A strided value or gradient goes one
        // element at a time.
        const int64_t run = w.stride == 1 && g.stride == 1 ? length : 1;
        for (int64_t i = 0; i < length; i += run) {
          step_run(coefficients, &g[i], &m[i], &v[i], &w[i], run);
        }
      });
}

absl::Status CheckAdamOptions(const AdamOptions& options) {
  TANDEM_RETURN_IF_ERROR(CheckRange("beta1", options.beta1, 1));
  TANDEM_RETURN_IF_ERROR(CheckRange("beta2", options.beta2, 1));
  TANDEM_RETURN_IF_ERROR(CheckRange("epsilon", options.epsilon));
  return CheckRange("the weight decay", options.weight_decay);
}

absl::StatusOr<std::vector<Tensor>> NewAdamState(const Tensor& value) {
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

absl::Status UpdateByAdam(const AdamOptions& options, Precision precision,
                          const Tensor& value, const Tensor& grad,
                          absl::Span<const Tensor> state) {
  const auto kernel = [options, precision](const Tensor& first,
                                           const auto&... rest) {
    VisitFloatType(first, [&]<typename T>(std::type_identity<T>) {
      AdamKernel<T>(options, precision, first, rest...);
    });
  };
  return RunOnHost(value.storage().stream(), kernel, value, grad, state[0],
                   state[1], state[2]);
}

// Returns the options of Adam that do what AdamW does to `group`.
AdamOptions OptionsOfGroup(const AdamWOptions& options, double learning_rate,
                           const ParameterGroup& group = {}) {
  return {.learning_rate = learning_rate * group.learning_rate_scale,
          .beta1 = options.beta1,
          .beta2 = options.beta2,
          .epsilon = options.epsilon,
          .weight_decay = group.weight_decay.value_or(options.weight_decay),
          .decouple_weight_decay = true};
}

// Returns the index of the group of each of `parameters`, if it has one.
absl::StatusOr<std::vector<std::optional<size_t>>> FindGroups(
    const Variables& parameters, absl::Span<const ParameterGroup> groups) {
  absl::flat_hash_map<const void*, size_t> indices;
  for (size_t i = 0; i < parameters.size(); ++i) {
    indices[VariableAccess::IdentityOf(parameters[i])] = i;
  }
  std::vector<std::optional<size_t>> group_of(parameters.size());
  for (size_t group = 0; group < groups.size(); ++group) {
    const std::string what = absl::StrFormat("group %d", group);
    TANDEM_RETURN_IF_ERROR(
        Annotate(CheckParameters(groups[group].parameters), what));
    for (const Variable& member : groups[group].parameters) {
      const auto found = indices.find(VariableAccess::IdentityOf(member));
      if (found != indices.end() && !group_of[found->second]) {
        group_of[found->second] = group;
        continue;
      }
      return InvalidArgument(
          "%s has %s, which is %s", what, member.edge().node->name(),
          found == indices.end() ? "not among the optimizer's parameters"
                                 : "in an earlier group too");
    }
  }
  return group_of;
}

}  // namespace

Adam::Adam(Variables parameters, const AdamOptions& options)
    : Optimizer("Adam", std::move(parameters), options.learning_rate),
      options_(options) {}

absl::Status Adam::CheckOptions() const { return CheckAdamOptions(options_); }

absl::StatusOr<std::vector<Tensor>> Adam::NewState(const Tensor& value) const {
  return NewAdamState(value);
}

std::string Adam::StateName(size_t index) const {
  return kAdamStateNames[index];
}

absl::Status Adam::Update(const Tensor& value, const Tensor& grad,
                          absl::Span<const Tensor> state) const {
  AdamOptions options = options_;
  options.learning_rate = learning_rate();
  return UpdateByAdam(options, Precision::kDouble, value, grad, state);
}

AdamW::AdamW(Variables parameters, AdamWOptions options)
    : Optimizer("AdamW", std::move(parameters), options.learning_rate),
      options_(std::move(options)),
      group_of_(FindGroups(this->parameters(), options_.groups)) {}

absl::Status AdamW::CheckOptions() const {
  TANDEM_RETURN_IF_ERROR(group_of_.status());
  TANDEM_RETURN_IF_ERROR(
      CheckAdamOptions(OptionsOfGroup(options_, learning_rate())));
  for (const ParameterGroup& group : options_.groups) {
    TANDEM_RETURN_IF_ERROR(CheckRange("a group's scale of the learning rate",
                                      group.learning_rate_scale));
    TANDEM_RETURN_IF_ERROR(
        CheckRange("a group's weight decay", group.weight_decay.value_or(0)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> AdamW::NewState(const Tensor& value) const {
  return NewAdamState(value);
}

std::string AdamW::StateName(size_t index) const {
  return kAdamStateNames[index];
}

absl::Status AdamW::Update(const Tensor& value, const Tensor& grad,
                           absl::Span<const Tensor> state) const {
  return UpdateByAdam(OptionsOfGroup(options_, learning_rate()),
                      Precision::kFloat, value, grad, state);
}

absl::Status AdamW::UpdateParameter(size_t index, const Tensor& value,
                                    const Tensor& grad,
                                    absl::Span<const Tensor> state) const {
  const std::optional<size_t> group = (*group_of_)[index];
  if (!group) return Update(value, grad, state);
  return UpdateByAdam(
      OptionsOfGroup(options_, learning_rate(), options_.groups[*group]),
      Precision::kFloat, value, grad, state);
}

bool AdamW::DecaysWeights() const {
  return options_.weight_decay != 0 ||
         std::ranges::any_of(options_.groups, [](const ParameterGroup& group) {
           return group.weight_decay.value_or(0) != 0;
         });
}

}  // namespace tandem::autograd
