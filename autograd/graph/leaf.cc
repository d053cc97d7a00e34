#include "tandem/autograd/graph/leaf.h"

#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

Leaf::Leaf(const Tensor& value, std::string_view name)
    : Node({}, 1, value.storage().stream()),
      parameter_name_(name),
      description_(absl::StrFormat("Parameter %s%s%s", name,
                                   name.empty() ? "" : " ", value.Describe())),
      op_context_(OpContext::Of(value)) {}

absl::Status Leaf::Expect(engine::Pass& pass) {
  const std::shared_ptr<GradientOwner> current_owner = owner();
  return current_owner ? current_owner->Expect(pass) : absl::OkStatus();
}

absl::Status Leaf::Apply(engine::Step& step) {
  const std::shared_ptr<GradientOwner> current_owner = owner();
  GradientSink* const sink = GradientSink::Of(step.pass());
  if (const auto* deferred = VariableAccess::DeferredOf(*step.results()[0])) {
    if (current_owner) return current_owner->Add(step.pass(), *deferred);
    if (sink == nullptr) return sum_.Add(*deferred);
  }
  const Variable gradient =
      Variable::FromGradient(std::move(step.results()[0]));
  TANDEM_RETURN_IF_ERROR(gradient.status());
  const Tensor& tensor = gradient.value();
  op_context_.WaitAndRecordUse(tensor);
  if (current_owner) return current_owner->Add(step.pass(), tensor);
  // The sum can adopt the tensor, and save a copy, if nothing else sees it. It
  // must also fill its storage, or a small view would keep a large block alive.
  const bool can_take = VariableAccess::IsWritable(gradient) &&
                        tensor.storage().stream() == stream() &&
                        tensor.storage().size() == tensor.nbytes();
  return sink != nullptr ? sink->Add(*this, tensor, can_take)
                         : sum_.Add(op_context_, tensor, can_take);
}

std::optional<Tensor> Leaf::grad() {
  if (const std::shared_ptr<GradientOwner> current_owner = owner()) {
    return current_owner->grad();
  }
  return sum_.get();
}

void Leaf::Clear() {
  if (const std::shared_ptr<GradientOwner> current_owner = owner()) {
    current_owner->Clear();
  }
  SetOwnSum(std::nullopt);
}

absl::StatusOr<std::optional<Tensor>> Leaf::SetOwner(
    const std::shared_ptr<GradientOwner>& owner) {
  const MutexLock lock(mutex_);
  if (!owner_.expired()) {
    return FailedPrecondition("its gradient is already being reduced");
  }
  owner_ = owner;
  return sum_.Replace(std::nullopt);
}

void Leaf::SetOwnSum(std::optional<Tensor> grad) {
  sum_.Replace(std::move(grad));
}

std::shared_ptr<GradientOwner> Leaf::owner() {
  const MutexLock lock(mutex_);
  return owner_.lock();
}

}  // namespace tandem::autograd
