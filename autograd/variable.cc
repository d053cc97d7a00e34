#include "tandem/autograd/variable.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tandem/autograd/leaf.h"
#include "tandem/autograd/math.h"
#include "tandem/autograd/tensor_gradient.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

Variable Variable::Constant(Tensor value) {
  return Computed(std::move(value), {});
}

Variable Variable::Parameter(Tensor value) {
  absl::Status status = math::CheckOperand(value);
  if (status.ok()) status = value.CheckWritable();
  if (!status.ok()) return Failed(Annotate(status, "Parameter"));
  const Ref<Leaf> leaf = MakeRef<Leaf>();
  Variable parameter = Computed(std::move(value), {leaf});
  parameter.state_->leaf = leaf.get();
  return parameter;
}

Variable Variable::Computed(Tensor value, engine::Edge edge) {
  auto state = MakeRef<State>();
  state->value = std::move(value);
  state->edge = std::move(edge);
  return Variable(std::move(state));
}

Variable Variable::Failed(absl::Status error) {
  auto state = MakeRef<State>();
  state->status = error.ok()
                      ? InvalidArgument("Variable::Failed was given no error")
                      : std::move(error);
  return Variable(std::move(state));
}

Variable::Variable()
    : Variable(Failed(FailedPrecondition("this Variable was never assigned"))) {
}

std::optional<Tensor> Variable::grad() const {
  return leaf() != nullptr ? leaf()->grad() : std::nullopt;
}

void Variable::ClearGrad() const {
  if (leaf() != nullptr) leaf()->Clear();
}

absl::Status CheckParameters(absl::Span<const Variable> variables) {
  absl::flat_hash_map<const Leaf*, size_t> indices;
  for (size_t index = 0; index < variables.size(); ++index) {
    const Variable& variable = variables[index];
    TANDEM_RETURN_IF_ERROR(
        Annotate(variable.status(), absl::StrFormat("parameter %d", index)));
    if (variable.leaf() == nullptr) {
      return InvalidArgument("variable %d was not made by Variable::Parameter",
                             index);
    }
    const size_t first =
        indices.try_emplace(variable.leaf(), index).first->second;
    if (first != index) {
      return InvalidArgument("parameters %d and %d are the same", first, index);
    }
  }
  return absl::OkStatus();
}

absl::Status Backward(const Variable& loss, const BackwardOptions& options) {
  TANDEM_RETURN_IF_ERROR(loss.status());
  if (loss.value().numel() != 1) {
    return InvalidArgument(
        "Backward: the loss must have one element, and is %s",
        loss.value().Describe());
  }
  if (!loss.requires_grad()) {
    return InvalidArgument("Backward: the loss depends on no parameter");
  }
  TANDEM_ASSIGN_OR_RETURN(Tensor one, math::OnesLike(loss.value()));
  return engine::RunBackward(
      {{loss.edge(), MakeRef<TensorGradient>(std::move(one))}}, options);
}

}  // namespace tandem::autograd
