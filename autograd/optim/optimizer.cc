// Implements the class Optimizer of autograd/optimizers.h.

#include <optional>
#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/autograd/optim/gradient_norm.h"
#include "tandem/autograd/optim/optimizer_access.h"
#include "tandem/autograd/optim/shared_memory.h"
#include "tandem/autograd/optimizers.h"
#include "tandem/core/status.h"

namespace tandem::autograd {
namespace {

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

}  // namespace

Optimizer::Optimizer(const char* name, Variables parameters,
                     double learning_rate)
    : name_(name),
      parameters_(std::move(parameters)),
      learning_rate_(learning_rate),
      parameters_status_(CheckParameters(parameters_)) {}

std::string Optimizer::StateName(size_t index) const {
  return absl::StrFormat("state%d", index);
}

absl::Status Optimizer::Check() const {
  TANDEM_RETURN_IF_ERROR(parameters_status_);
  TANDEM_RETURN_IF_ERROR(CheckRange("the learning rate", learning_rate_));
  return CheckOptions();
}

absl::Status Optimizer::Prepare() {
  TANDEM_RETURN_IF_ERROR(Check());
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
    TANDEM_RETURN_IF_ERROR(
        Annotate(UpdateParameter(i, value, *grad, states_[i]), name_));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Optimizer::ClipGradientNorm(double max_norm) {
  const auto clip = [&]() -> absl::StatusOr<double> {
    TANDEM_RETURN_IF_ERROR(parameters_status_);
    std::vector<Tensor> gradients;
    std::vector<double> squares(parameters_.size());
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const std::optional<Tensor> grad = parameters_[i].grad();
      if (!grad) continue;
      TANDEM_ASSIGN_OR_RETURN(squares[i], SumOfSquares(*grad));
      gradients.push_back(*grad);
    }
    return ScaleToNorm(gradients, max_norm, parameters_, squares);
  };
  absl::StatusOr<double> norm = clip();
  return norm.ok() ? norm : Annotate(norm.status(), "ClipGradientNorm");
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

}  // namespace tandem::autograd
