// Implements Dropout of autograd/nn.h, and nn/dropout.h.

#include "tandem/autograd/nn/dropout.h"

#include "tandem/autograd/nn.h"
#include "tandem/autograd/ops/elementwise.h"

namespace tandem::autograd::nn {

absl::Status CheckDropoutProbability(double probability) {
  if (probability >= 0 && probability <= 1) return absl::OkStatus();
  return InvalidArgument(
      "the probability of dropout must be from 0 to 1, and is %g", probability);
}

Variable ApplyMask(const Variable& x, kernels::DropoutMask mask) {
  if (mask.probability == 0) return x;
  const auto kernel = [mask](const Tensor& out, const Tensor& in) {
    VisitFloatType(out, [&]<typename T>(std::type_identity<T>) {
      kernels::ParallelFor(out.numel(), kernels::GrainFor(1),
                           [&](int64_t begin, int64_t end) {
                             mask.Apply(begin, in.data<T>() + begin,
                                        out.data<T>() + begin, end - begin);
                           });
    });
  };
  return Operation("Dropout", {&x})
      .Run(
          [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
            TANDEM_ASSIGN_OR_RETURN(const Tensor dense,
                                    op_context.Contiguous(x.value()));
            TANDEM_ASSIGN_OR_RETURN(Tensor result, op_context.NewLike(dense));
            TANDEM_RETURN_IF_ERROR(
                RunOnHost(op_context.stream, kernel, result, dense));
            return result;
          },
          [mask](int /*operand*/, const Variable& gradient) {
            return ApplyMask(gradient, mask);
          });
}

Variable Dropout(const Variable& x, double probability,
                 const Generator& generator) {
  if (const absl::Status valid = CheckDropoutProbability(probability);
      !valid.ok()) {
    return Operation("Dropout", {&x}).Fail(valid);
  }
  return probability == 0 ? x
                          : ApplyMask(x, {probability, generator.NextKey()});
}

}  // namespace tandem::autograd::nn
