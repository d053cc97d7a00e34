#include "tandem/autograd/ops/fused_node.h"

#include <algorithm>
#include <utility>

#include "tandem/autograd/backward.h"
#include "tandem/autograd/graph/roots.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd {
namespace {

class FusedNode final : public engine::Node {
 public:
  // What the node holds until ReleaseSaved.
  struct Contents {
    Allocator allocator;  // For the gradients.
    std::vector<internal::SavedValue> operands;
    std::vector<internal::SavedValue> saved;
    FusedBackward backward;
    ComposedFunction composed;
  };

  FusedNode(const char* name, engine::Edges edges, const Stream& stream,
            Contents contents)
      : Node(std::move(edges), 1, stream),
        name_(name),
        contents_(std::move(contents)) {}

  std::string_view name() const override { return name_; }

 private:
  absl::Status Apply(engine::Step& step) override {
    const BackwardScope scope(step, *this);
    const Variable gradient =
        Variable::FromGradient(std::move(step.results()[0]));
    TANDEM_RETURN_IF_ERROR(gradient.status());
    TANDEM_ASSIGN_OR_RETURN(const Variables operands, Load(contents_.operands));
    TANDEM_ASSIGN_OR_RETURN(engine::Gradients gradients,
                            internal::mode.records
                                ? DifferentiateComposed(operands, gradient)
                                : CallBackward(operands, gradient));
    std::ranges::move(gradients, step.operands().begin());
    return absl::OkStatus();
  }

  // Returns the values, ready on the node's stream.
  absl::StatusOr<Variables> Load(
      absl::Span<const internal::SavedValue> values) {
    Variables loaded;
    for (const internal::SavedValue& value : values) {
      TANDEM_RETURN_IF_ERROR(loaded.emplace_back(value.Load(this)).status());
      OpContext{stream()}.WaitAndRecordUse(loaded.back().value());
    }
    return loaded;
  }

  absl::StatusOr<engine::Gradients> CallBackward(const Variables& operands,
                                                 const Variable& gradient) {
    TANDEM_ASSIGN_OR_RETURN(const Variables loaded, Load(contents_.saved));
    std::vector<Tensor> saved;
    for (const Variable& each : loaded) saved.push_back(each.value());
    const OpContext op_context = {stream(), contents_.allocator};
    op_context.WaitAndRecordUse(gradient.value());
    TANDEM_ASSIGN_OR_RETURN(
        Variables computed,
        contents_.backward(op_context, operands, saved, gradient));
    engine::Gradients gradients(operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].requires_grad()) continue;
      TANDEM_RETURN_IF_ERROR(computed[i].status());
      gradients[i] = std::move(computed[i]).ToGradient();
    }
    return gradients;
  }

  // Returns the operands' gradients with a history, from a nested pass over the
  // composed function.
  absl::StatusOr<engine::Gradients> DifferentiateComposed(
      Variables operands, const Variable& gradient) const {
    if (!contents_.composed) {
      return Unimplemented("it has no composed form for a second derivative");
    }
    // The nested pass ends at a new view of each operand. It would otherwise
    // follow a path from one operand to another, which the outer pass does too.
    engine::Options options = {
        .create_graph = true, .stream = stream(), .stop_at_inputs = true};
    for (Variable& operand : operands) {
      operand = Expand(operand, operand.shape());
      options.inputs.push_back(operand.edge());
    }
    const Output output = {contents_.composed(operands), gradient};
    std::vector<engine::Root> roots;
    TANDEM_RETURN_IF_ERROR(
        AddRootsOf("its composed form", {&output, 1}, roots));
    return engine::RunBackward(std::move(roots), std::move(options));
  }

  void ReleaseSaved() override { contents_ = {}; }

  const char* const name_;
  Contents contents_;
};

}  // namespace

Variable RunFused(const char* name, absl::Span<const Variable> operands,
                  FusedForward forward, FusedBackward backward,
                  ComposedFunction composed) {
  const Operation operation(name, AddressesOf(operands));
  if (operation.ok() && operands[0].value().dtype() == DType::kFloat64) {
    if (composed) return composed(operands);
    return operation.Fail(Unimplemented("it has no composed form for float64"));
  }
  Allocator allocator;
  std::vector<Tensor> saved;
  return operation.RunWithNode(
      [&](const OpContext& op_context) {
        allocator = op_context.allocator;
        return forward(op_context, saved);
      },
      [&](engine::Edges edges, const Stream& stream) {
        FusedNode::Contents contents = {.allocator = allocator,
                                        .backward = std::move(backward),
                                        .composed = std::move(composed)};
        for (const Variable& operand : operands) {
          contents.operands.push_back(internal::SavedValue::Operand(operand));
        }
        // Saved as results, these are recomputed under a Checkpoint.
        for (const Tensor& tensor : saved) {
          contents.saved.push_back(internal::SavedValue::Result(tensor, 0));
        }
        return MakeRef<FusedNode>(name, std::move(edges), stream,
                                  std::move(contents));
      });
}

}  // namespace tandem::autograd
