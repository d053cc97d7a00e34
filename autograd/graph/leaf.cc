#include "tandem/autograd/graph/leaf.h"

#include <utility>

#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

Leaf::Leaf(const Tensor& value, std::string_view name)
    : Node({}, 1, value.storage().stream()),
      own_name_(name),
      description_(absl::StrFormat("Parameter %s%s%s", name,
                                   name.empty() ? "" : " ", value.Describe())),
      op_context_(OpContext::Of(value)) {}

absl::Status Leaf::Expect(engine::Pass& pass) {
  const std::shared_ptr<GradientOwner> bound = keeper();
  return bound ? bound->Expect(pass) : absl::OkStatus();
}

absl::Status Leaf::Apply(engine::Step& step) {
  const Variable gradient =
      Variable::FromGradient(std::move(step.results()[0]));
  const Tensor& tensor = gradient.value();
  op_context_.Use(tensor);
  if (const std::shared_ptr<GradientOwner> bound = keeper()) {
    return bound->Add(step.pass(), tensor);
  }
  // A small view would keep all of a large block.
  const bool can_take = VariableAccess::IsWritable(gradient) &&
                        tensor.storage().stream() == stream() &&
                        tensor.storage().size() == tensor.nbytes();
  GradientSink* const sink = GradientSink::Of(step.pass());
  return sink != nullptr ? sink->Add(*this, tensor, can_take)
                         : sum_.Add(op_context_, tensor, can_take);
}

std::optional<Tensor> Leaf::grad() {
  if (const std::shared_ptr<GradientOwner> bound = keeper()) {
    return bound->grad();
  }
  return sum_.get();
}

void Leaf::Clear() {
  if (const std::shared_ptr<GradientOwner> bound = keeper()) bound->Clear();
  HandBack(std::nullopt);
}

absl::StatusOr<std::optional<Tensor>> Leaf::Bind(
    const std::shared_ptr<GradientOwner>& keeper) {
  const MutexLock lock(mutex_);
  if (!keeper_.expired()) {
    return FailedPrecondition("its gradient is already being reduced");
  }
  keeper_ = keeper;
  return sum_.Replace(std::nullopt);
}

void Leaf::HandBack(std::optional<Tensor> grad) {
  sum_.Replace(std::move(grad));
}

std::shared_ptr<GradientOwner> Leaf::keeper() {
  const MutexLock lock(mutex_);
  return keeper_.lock();
}

}  // namespace tandem::autograd
