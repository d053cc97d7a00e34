#include "tandem/autograd/graph/saved_value.h"

#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/scopes.h"
#include "tandem/core/status.h"

namespace tandem::autograd::internal {

void WatchOperand(const Variable& operand) {
  if (mode.checkpoint != nullptr && !VariableAccess::IsGuarded(operand)) {
    mode.checkpoint->Watch(operand.value());
  }
}

SavedValue SavedValue::Operand(const Variable& operand) {
  SavedValue saved;
  // Parameters and constants are held even under a checkpoint. They mostly
  // outlive it anyway, and only if they are held can a change be noticed. A
  // failed Variable is held because recomputation would lose its error.
  if (mode.checkpoint == nullptr || !operand.requires_grad() ||
      VariableAccess::LeafOf(operand) != nullptr || !operand.status().ok()) {
    saved.value_ = operand;
    saved.version_or_index_ = operand.value().storage().version();
  } else {
    saved.value_ = Variable::Computed(Tensor(), operand.edge());
    saved.checkpoint_ = Ref<CheckpointCall>::Share(mode.checkpoint);
    saved.version_or_index_ = mode.checkpoint->Save(operand.value());
  }
  return saved;
}

SavedValue SavedValue::Result(const Tensor& value, int result) {
  SavedValue saved;
  saved.result_ = result;
  if (mode.checkpoint == nullptr) {
    saved.value_ = Variable::Constant(value);
    saved.version_or_index_ = value.storage().version();
  } else {
    saved.checkpoint_ = Ref<CheckpointCall>::Share(mode.checkpoint);
    saved.version_or_index_ = mode.checkpoint->Save(value);
  }
  return saved;
}

Variable SavedValue::Load(engine::Node* node) const {
  const Tensor& held = value_.value();
  if (!checkpoint_ && held.storage().version() != version_or_index_) {
    return Variable::Failed(FailedPrecondition(
        "the %s that it saved has been changed in place since",
        held.Describe()));
  }
  // An operand still has its history, and a result needs one only in a pass
  // that creates a graph.
  if (!checkpoint_ && (result_ < 0 || !mode.records)) return value_;
  absl::StatusOr<Tensor> value =
      checkpoint_ ? checkpoint_->Take(version_or_index_) : held;
  if (!value.ok()) return Variable::Failed(value.status());
  return Variable::Computed(
      *std::move(value),
      result_ < 0 ? value_.edge()
                  : engine::Edge{Ref<engine::Node>::Share(node), result_});
}

}  // namespace tandem::autograd::internal
