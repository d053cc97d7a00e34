// Implements autograd/fused.h: gives a FusedOp's kernels their tensors.

#include "tandem/autograd/fused.h"

#include <utility>

#include "tandem/autograd/ops/fused_node.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/core/tensor/rows.h"

namespace tandem::autograd {
namespace {

// Returns whether `tensor` has a layout that FusedOp::accepts_row_strides
// allows.
bool HasSeparateRows(const Tensor& tensor) {
  return tensor.ndim() >= 2 && tensor.strides().back() == 1 &&
         tensor.strides().end()[-2] >= tensor.shape().back();
}

// Returns the operands' values in a layout that the kernels accept.
absl::StatusOr<std::vector<Tensor>> KernelOperands(
    const OpContext& op_context, absl::Span<const Variable> operands,
    bool accepts_row_strides) {
  std::vector<Tensor> values;
  for (const Variable& operand : operands) {
    Tensor& value = values.emplace_back(operand.value());
    if (accepts_row_strides && HasSeparateRows(value)) continue;
    TANDEM_ASSIGN_OR_RETURN(value, op_context.Contiguous(value));
  }
  return values;
}

// Calls `kernel` in the order of `stream`, as RunOnHost does.
absl::Status RunKernel(const Stream& stream, const FusedOp::Kernel& kernel,
                       FusedOp::Tensors tensors) {
  if (stream.is_cpu()) return CatchExceptions([&] { return kernel(tensors); });
  const auto record = [&](Tensor& tensor) {
    tensor.RecordStream(stream);
    tensor = tensor.Unowned();
  };
  for (auto* list : {&tensors.operands, &tensors.outputs, &tensors.saved}) {
    std::ranges::for_each(*list, record);
  }
  record(tensors.result_gradient);
  return RunOnHost(stream, [kernel, tensors] { return kernel(tensors); });
}

}  // namespace

Variable FusedOp::Run(absl::Span<const Variable> operands) && {
  if (operands.empty() || !forward || !backward) {
    return Variable::Failed(InvalidArgument(
        "%s: it needs an operand, a forward kernel and a backward one", name));
  }
  const auto run_forward =
      [&](const OpContext& op_context,
          std::vector<Tensor>& saved) -> absl::StatusOr<Tensor> {
    Tensors tensors;
    TANDEM_ASSIGN_OR_RETURN(
        tensors.operands,
        KernelOperands(op_context, operands, accepts_row_strides));
    TANDEM_ASSIGN_OR_RETURN(Tensor result,
                            op_context.New(shape, DType::kFloat32));
    for (const Dims& each : saved_shapes) {
      TANDEM_ASSIGN_OR_RETURN(saved.emplace_back(),
                              op_context.New(each, DType::kFloat32));
    }
    tensors.outputs = {result};
    tensors.saved = saved;
    TANDEM_RETURN_IF_ERROR(
        RunKernel(op_context.stream, forward, std::move(tensors)));
    return result;
  };
  auto run_backward =
      [kernel = std::move(backward), accepts_strides = accepts_row_strides](
          const OpContext& op_context, const Variables& loaded,
          const std::vector<Tensor>& saved,
          const Variable& gradient) -> absl::StatusOr<Variables> {
    Tensors tensors = {.saved = saved};
    TANDEM_ASSIGN_OR_RETURN(
        tensors.operands, KernelOperands(op_context, loaded, accepts_strides));
    TANDEM_ASSIGN_OR_RETURN(tensors.result_gradient,
                            op_context.Contiguous(gradient.value()));
    Variables gradients;
    for (const Variable& operand : loaded) {
      TANDEM_ASSIGN_OR_RETURN(tensors.outputs.emplace_back(),
                              op_context.NewLike(operand.value()));
      gradients.push_back(Variable::Constant(tensors.outputs.back()));
    }
    TANDEM_RETURN_IF_ERROR(
        RunKernel(op_context.stream, kernel, std::move(tensors)));
    return gradients;
  };
  return RunFused(name, operands, run_forward, std::move(run_backward),
                  std::move(composed));
}

}  // namespace tandem::autograd
