#include "tandem/autograd/graph/gradient_sum.h"

#include <utility>

#include "tandem/core/kernels/combine/unchecked.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

absl::Status GradientSum::Add(const OpContext& op_context,
                              const Tensor& gradient, bool can_take) {
  std::optional<Tensor> copy;
  // Allocating may run the user's callbacks, so the first gradient is copied
  // outside the lock. Another thread may start the sum meanwhile, hence the
  // loop.
  while (true) {
    if (const MutexLock lock(mutex_); sum_) {
      sum_->MarkChanged();
      return kernels::CombineUnchecked(*sum_, {{1, *sum_}, {1, gradient}}, 0,
                                       op_context.stream);
    } else if (copy || can_take) {
      sum_ = copy.value_or(gradient);
      return absl::OkStatus();
    }
    TANDEM_ASSIGN_OR_RETURN(copy, op_context.Copy(gradient));
  }
}

absl::Status GradientSum::Add(const internal::DeferredGradient& gradient) {
  if (const MutexLock lock(mutex_); sum_) {
    sum_->MarkChanged();
    return gradient.WriteRows(*sum_, 0, /*accumulate=*/true);
  }
  TANDEM_ASSIGN_OR_RETURN(const Tensor whole, gradient.Evaluate());
  return Add(OpContext::Of(whole), whole, /*can_take=*/true);
}

std::optional<Tensor> GradientSum::get() const {
  const MutexLock lock(mutex_);
  return sum_;
}

std::optional<Tensor> GradientSum::Replace(std::optional<Tensor> sum) {
  const MutexLock lock(mutex_);
  return std::exchange(sum_, std::move(sum));
}

}  // namespace tandem::autograd
