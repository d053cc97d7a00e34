#include "tandem/autograd/graph/saved.h"

#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/scopes.h"
#include "tandem/core/status.h"

namespace tandem::autograd::internal {

void WatchOperand(const Variable& operand) {
  if (mode.keeper != nullptr && !VariableAccess::IsGuarded(operand)) {
    mode.keeper->Watch(operand.value());
  }
}

Saved Saved::Operand(const Variable& operand) {
  Saved saved;
  // Parameters and constants mostly outlive a checkpoint anyway, and only if
  // they are held can a change to them be noticed.
  if (mode.keeper == nullptr || !operand.requires_grad() ||
      VariableAccess::LeafOf(operand) != nullptr) {
    saved.value_ = operand;
    saved.version_or_number_ = operand.value().storage().version();
  } else {
    saved.value_ = Variable::Computed(Tensor(), operand.edge());
    saved.keeper_ = Ref<Keeper>::Share(mode.keeper);
    saved.version_or_number_ = mode.keeper->Put(operand.value());
  }
  return saved;
}

Saved Saved::Result(const Tensor& value, int result) {
  Saved saved;
  saved.result_ = result;
  if (mode.keeper == nullptr) {
    saved.value_ = Variable::Constant(value);
    saved.version_or_number_ = value.storage().version();
  } else {
    saved.keeper_ = Ref<Keeper>::Share(mode.keeper);
    saved.version_or_number_ = mode.keeper->Put(value);
  }
  return saved;
}

Variable Saved::Load(engine::Node* node) const {
  const Tensor& held = value_.value();
  if (!keeper_ && held.storage().version() != version_or_number_) {
    return Variable::Failed(FailedPrecondition(
        "the %s that it saved has been changed in place since",
        held.Describe()));
  }
  if (!keeper_ && (result_ < 0 || !mode.records)) return value_;
  absl::StatusOr<Tensor> value =
      keeper_ ? keeper_->Take(version_or_number_) : held;
  if (!value.ok()) return Variable::Failed(value.status());
  return Variable::Computed(
      *std::move(value),
      result_ < 0 ? value_.edge()
                  : engine::Edge{Ref<engine::Node>::Share(node), result_});
}

}  // namespace tandem::autograd::internal
