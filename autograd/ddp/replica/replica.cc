#include "tandem/autograd/ddp/replica/replica.h"

#include <map>

#include "tandem/autograd/graph/leaf.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// Returns the view through which `variable` is overwritten: its value, without
// the repeats that Tensor::Expand adds. Fails if there is no such view.
absl::StatusOr<Tensor> WritableViewOf(const Variable& variable) {
  TANDEM_RETURN_IF_ERROR(variable.status());
  if (variable.requires_grad() && VariableAccess::LeafOf(variable) == nullptr) {
    return InvalidArgument(
        "it requires a gradient, and was not made by Variable::Parameter");
  }
  Tensor view = variable.value();
  for (int dim = 0; dim < view.ndim(); ++dim) {
    if (view.strides()[dim] != 0 || view.shape()[dim] <= 1) continue;
    TANDEM_ASSIGN_OR_RETURN(view, view.Slice(dim, 0, 1));
  }
  if (view.numel() > 0) TANDEM_RETURN_IF_ERROR(view.CheckWritable());
  return view;
}

// Remembers where in a list each address first came.
class FirstPositions {
 public:
  // Returns the first position of `address`, which also comes at `position`. A
  // null address never counts as having come before.
  size_t Add(const void* address, size_t position) {
    if (address == nullptr) return position;
    return positions_.try_emplace(address, position).first->second;
  }

 private:
  std::map<const void*, size_t> positions_;
};

}  // namespace

absl::StatusOr<Replica> Replica::Of(absl::Span<const Variable> variables,
                                    absl::Span<const std::string> given_names) {
  Replica replica;
  FirstPositions leaves;
  FirstPositions addresses;
  for (size_t index = 0; index < variables.size(); ++index) {
    const absl::StatusOr<Tensor> view = WritableViewOf(variables[index]);
    if (!view.ok()) {
      return Annotate(view.status(), absl::StrFormat("parameter %d", index));
    }
    const Leaf* const leaf = VariableAccess::LeafOf(variables[index]);
    const bool is_empty = view->numel() == 0;
    const size_t same_leaf = leaves.Add(leaf, index);
    const size_t same_start =
        addresses.Add(is_empty ? nullptr : view->data(), index);

    replica.values.push_back(variables[index].value());
    std::string& name = replica.names.emplace_back();
    if (leaf != nullptr) name = leaf->parameter_name();
    if (index < given_names.size()) name = given_names[index];
    std::string& role =
        replica.roles.emplace_back(leaf != nullptr ? "trainable" : "frozen");
    if (same_leaf != index) {
      absl::StrAppendFormat(&role, ", a repeat of parameter %d", same_leaf);
      continue;
    }
    if (same_start != index) {
      absl::StrAppendFormat(&role, ", in the memory of parameter %d",
                            same_start);
    }
    // Views may overlap, as a weight and its transpose do. Broadcasts run one
    // after another, so each leaves the root's values in the shared elements.
    if (!is_empty) {
      (leaf != nullptr ? replica.weights : replica.buffers).push_back(*view);
    }
    if (leaf != nullptr) {
      replica.trainable.push_back(variables[index]);
      replica.trainable_names.push_back(name);
    }
  }
  return replica;
}

}  // namespace tandem::autograd::ddp
