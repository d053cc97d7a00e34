#include "tandem/autograd/ops/operation.h"

#include <algorithm>

#include "tandem/autograd/graph/first_error.h"
#include "tandem/autograd/graph/variable_access.h"

namespace tandem::autograd {
namespace {

// The node of an operation that failed. It only keeps the operands reachable,
// and fails any pass that runs it.
class FailedNode final : public engine::Node {
 public:
  FailedNode(absl::Status error, engine::Edges edges)
      : Node(std::move(edges)), error_(std::move(error)) {}

  std::string_view name() const override { return "a failed operation"; }

 private:
  absl::Status Apply(engine::Step& /*step*/) override { return error_; }

  const absl::Status error_;
};

bool IsDifferentiableType(DType dtype) { return dtype <= DType::kFloat64; }

}  // namespace

absl::Status CheckDifferentiableType(const Tensor& tensor) {
  if (IsDifferentiableType(tensor.dtype())) return absl::OkStatus();
  return InvalidArgument("%s is neither float32 nor float64",
                         tensor.Describe());
}

absl::Status CheckGradient(const Variable& gradient, const Tensor& value) {
  TANDEM_RETURN_IF_ERROR(gradient.status());
  if (SameShapeTypeAndDevice(gradient.value(), value)) return absl::OkStatus();
  return InvalidArgument("%s cannot be the gradient of %s",
                         DescribeWithDevice(gradient.value()),
                         DescribeWithDevice(value));
}

absl::StatusOr<int> ResolveDim(const Tensor& tensor, int dim) {
  if (dim >= -tensor.ndim() && dim < tensor.ndim()) {
    return dim < 0 ? dim + tensor.ndim() : dim;
  }
  return InvalidArgument("%s has no dimension %d", tensor.Describe(), dim);
}

std::optional<Dims> BroadcastShapes(absl::Span<const int64_t> a,
                                    absl::Span<const int64_t> b) {
  Dims shape(std::max(a.size(), b.size()), 1);
  for (const absl::Span<const int64_t> each : {a, b}) {
    int64_t* extent = shape.data() + (shape.size() - each.size());
    for (const int64_t own : each) {
      if (own != 1 && *extent != 1 && own != *extent) return std::nullopt;
      if (own != 1) *extent = own;
      ++extent;
    }
  }
  return shape;
}

Stream StreamFor(const Tensor& tensor) {
  Stream own = tensor.storage().stream();
  const Stream* const scoped = internal::mode.stream;
  return scoped != nullptr && scoped->device() == own.device() ? *scoped : own;
}

Variable FailedWithHistory(absl::Status error,
                           absl::Span<const Variable* const> operands) {
  FirstError first;
  engine::Edges edges;
  bool is_tracked = false;
  for (const Variable* operand : operands) {
    first.Update(*operand);
    edges.push_back(operand->edge());
    is_tracked |= operand->requires_grad();
  }
  first.Update(std::move(error));
  if (!is_tracked || !internal::mode.records) return first.ToVariable();
  return first.ToVariable(
      {MakeRef<FailedNode>(first.status(), std::move(edges))});
}

absl::Status CheckNoNan(std::string_view name, const Tensor& result,
                        absl::Span<const Variable* const> operands) {
  TANDEM_ASSIGN_OR_RETURN(const bool has_nan, HasNan(result));
  if (!has_nan) return absl::OkStatus();
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor& operand = operands[i]->value();
    if (IsDifferentiableType(operand.dtype()) &&
        HasNan(operand).value_or(false)) {
      return absl::OutOfRangeError(
          absl::StrFormat("%s: operand %d, a %s, came with a NaN", name, i,
                          operand.Describe()));
    }
  }
  return absl::OutOfRangeError(absl::StrFormat(
      "%s: its result, a %s, has the first NaN", name, result.Describe()));
}

Operation::Operation(const char* name,
                     absl::Span<const Variable* const> operands)
    : name_(name), operands_(operands.begin(), operands.end()) {
  const Tensor& first = operands[0]->value();

  // Operands that are valid and on the CPU are the common case. One loop
  // recognises them, and they need no further checks and no stream ordering.
  bool is_valid_on_cpu = IsDifferentiableType(first.dtype());

  for (const Variable* operand : operands) {
    const Variable::State& state = operand->state();
    is_tracked_ |= static_cast<bool>(state.edge.node);
    if (internal::mode.checkpoint != nullptr) internal::WatchOperand(*operand);
    is_valid_on_cpu &= state.IsIntact() &&
                       state.value.dtype() == first.dtype() &&
                       state.value.storage().is_cpu();
    // The result uses the first allocator, other than the heap, of any operand.
    if (op_context_.allocator == Allocator()) {
      op_context_.allocator = state.value.storage().allocator_for_results();
    }
  }
  is_tracked_ &= internal::mode.records;
  if (is_valid_on_cpu) return;
  status_ = CheckOperands();
  if (!ok()) return;
  op_context_.stream = StreamFor(first);
  for (const Variable* operand : operands) {
    op_context_.WaitAndRecordUse(operand->value());
  }
}

absl::Status Operation::CheckOperands() const {
  for (const Variable* operand : operands_) {
    TANDEM_RETURN_IF_ERROR(operand->status());
  }
  const Tensor& first = operands_[0]->value();
  for (const Variable* operand : operands_) {
    const Tensor& value = operand->value();
    if (is_tracked_) {
      TANDEM_RETURN_IF_ERROR(
          Annotate(VariableAccess::CheckIntact(*operand), name_));
    }
    TANDEM_RETURN_IF_ERROR(Annotate(CheckDifferentiableType(value), name_));
    if (value.dtype() != first.dtype()) {
      return InvalidArgument("%s: %s and %s differ in type", name_,
                             first.Describe(), value.Describe());
    }
    if (value.storage().stream().device() !=
        first.storage().stream().device()) {
      return InvalidArgument("%s: %s and %s are on different devices", name_,
                             DescribeWithDevice(first),
                             DescribeWithDevice(value));
    }
  }
  return absl::OkStatus();
}

Variable Operation::Fail(const absl::Status& error) const {
  return FailedWithHistory(ok() ? Annotate(error, name_) : status_, operands_);
}

engine::Edges Operation::OperandEdges() const {
  engine::Edges edges;
  for (const Variable* operand : operands_) edges.push_back(operand->edge());
  return edges;
}

Variable Operation::MakeResult(Tensor&& value, engine::Edge&& edge) const {
  if (internal::mode.checks_nan) {
    const absl::Status checked = CheckNoNan(name_, value, operands_);
    if (!checked.ok()) return FailedWithHistory(checked, operands_);
  }
  auto state = MakeRef<Variable::State>(std::move(value), std::move(edge));
  // A view is guarded only if its operand is: a view of a parameter follows the
  // parameter's updates.
  if (is_view_ && state->value.data() != nullptr &&
      state->value.storage().data() == operands_[0]->value().storage().data()) {
    state->is_guarded &= operands_[0]->state().is_guarded;
  }
  return Variable(std::move(state));
}

}  // namespace tandem::autograd
