// How a differentiable operation on Variables is written.

#ifndef TANDEM_AUTOGRAD_OPERATION_H_
#define TANDEM_AUTOGRAD_OPERATION_H_

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "tandem/autograd/math.h"
#include "tandem/autograd/tensor_gradient.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

// The node of an operation whose `derivative(int operand, const Tensor&
// gradient)` returns that operand's gradient. What it captures is the
// operation's saved values.
template <typename Derivative>
class DerivativeNode final : public engine::Node {
 public:
  DerivativeNode(const char* name, engine::Edges edges, Derivative derivative)
      : Node(std::move(edges)),
        name_(name),
        derivative_(std::move(derivative)) {}

  std::string_view name() const override { return name_; }

  absl::Status Apply(engine::Pass& /*pass*/,
                     absl::Span<Ref<engine::Gradient>> results,
                     absl::Span<Ref<engine::Gradient>> operands) override {
    if (!derivative_) {
      return FailedPrecondition(
          "an earlier pass freed its saved values; give that pass keep_graph");
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!edges()[i].node) continue;
      TANDEM_ASSIGN_OR_RETURN(
          Tensor gradient,
          (*derivative_)(static_cast<int>(i),
                         TensorGradient::From(*results[0]).tensor()));
      operands[i] = MakeRef<TensorGradient>(std::move(gradient));
    }
    return absl::OkStatus();
  }

  void ReleaseSaved() override { derivative_.reset(); }

 private:
  const char* name_;
  std::optional<Derivative> derivative_;
};

// One call of an operation. It checks the operands, passes on their errors, and
// records history if any of them needs a gradient.
template <size_t N>
class Operation {
 public:
  Operation(const char* name, std::array<const Variable*, N> operands)
      : name_(name), operands_(operands) {}

  // `forward()` returns a StatusOr<Tensor>. `make_derivative(result)` returns a
  // DerivativeNode's function, and is called only if one is needed.
  template <typename Forward, typename MakeDerivative>
  Variable Run(Forward forward, MakeDerivative make_derivative) const {
    bool requires_grad = false;
    for (const Variable* operand : operands_) {
      if (!operand->status().ok()) return *operand;
      requires_grad |= operand->requires_grad();
    }
    const absl::Status checked = CheckOperands();
    absl::StatusOr<Tensor> result = checked.ok() ? forward() : checked;
    if (!result.ok()) return Variable::Failed(Annotate(result.status(), name_));
    if (!requires_grad) return Variable::Constant(*std::move(result));

    engine::Edges edges;
    for (const Variable* operand : operands_) edges.push_back(operand->edge());
    auto derivative = make_derivative(*result);
    auto node = MakeRef<DerivativeNode<decltype(derivative)>>(
        name_, std::move(edges), std::move(derivative));
    return Variable::Computed(*std::move(result), {std::move(node)});
  }

 private:
  absl::Status CheckOperands() const {
    const Tensor& first = operands_[0]->value();
    for (const Variable* operand : operands_) {
      TANDEM_RETURN_IF_ERROR(math::CheckOperand(operand->value()));
      if (operand->value().dtype() != first.dtype()) {
        return InvalidArgument("%s and %s differ in type", first.Describe(),
                               operand->value().Describe());
      }
    }
    return absl::OkStatus();
  }

  const char* name_;
  std::array<const Variable*, N> operands_;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPERATION_H_
