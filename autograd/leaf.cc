#include "tandem/autograd/leaf.h"

#include "tandem/autograd/math.h"
#include "tandem/autograd/tensor_gradient.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

absl::Status Leaf::Apply(engine::Pass& pass,
                         absl::Span<Ref<engine::Gradient>> results,
                         absl::Span<Ref<engine::Gradient>> /*operands*/) {
  const TensorGradient& gradient = TensorGradient::From(*results[0]);
  std::shared_ptr<const Binding> binding;
  {
    const MutexLock lock(mutex_);
    binding = binding_.lock();
    if (grad_) {
      math::AddScaled(1, gradient.tensor(), *grad_);
    } else if (binding != nullptr) {
      TANDEM_RETURN_IF_ERROR(binding->buffer.CopyFrom(gradient.tensor()));
      grad_ = binding->buffer;
    } else if (gradient.IsWritable()) {
      grad_ = gradient.tensor();
    } else {
      TANDEM_ASSIGN_OR_RETURN(grad_, gradient.tensor().Clone());
    }
  }
  return binding != nullptr ? binding->on_accumulated(pass) : absl::OkStatus();
}

std::optional<Tensor> Leaf::grad() {
  const MutexLock lock(mutex_);
  return grad_;
}

void Leaf::Clear() {
  const MutexLock lock(mutex_);
  grad_.reset();
}

absl::Status Leaf::Bind(const std::shared_ptr<const Binding>& binding) {
  const MutexLock lock(mutex_);
  if (!binding_.expired()) {
    return FailedPrecondition("its gradient is already being reduced");
  }
  if (grad_) {
    TANDEM_RETURN_IF_ERROR(binding->buffer.CopyFrom(*grad_));
    grad_ = binding->buffer;
  }
  binding_ = binding;
  return absl::OkStatus();
}

void Leaf::EnsureGrad() {
  const MutexLock lock(mutex_);
  const std::shared_ptr<const Binding> binding = binding_.lock();
  if (grad_ || binding == nullptr) return;
  math::Fill(0, binding->buffer);
  grad_ = binding->buffer;
}

}  // namespace tandem::autograd
