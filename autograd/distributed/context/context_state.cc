#include "tandem/autograd/distributed/context/context_state.h"

#include "tandem/autograd/distributed/context/registry.h"

namespace tandem::autograd::distributed {

absl::Status ContextState::status() const {
  const MutexLock lock(mutex_);
  return status_;
}

absl::StatusOr<Id> ContextState::AddSend(engine::Edge edge) {
  const Id send = registry_->NewId();
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(status_);
  contents_.sends[send] = std::move(edge);
  return send;
}

absl::StatusOr<engine::Edge> ContextState::FindSend(Id send) const {
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(status_);
  const auto found = contents_.sends.find(send);
  if (found != contents_.sends.end()) return found->second;
  return FailedPrecondition("the context has been released");
}

absl::StatusOr<std::shared_ptr<GradientSum>> ContextState::SumFor(Leaf& leaf) {
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(status_);
  Sum& entry = contents_.sums[&leaf];
  if (entry.sum == nullptr) {
    entry = {Ref<Leaf>::Share(&leaf), std::make_shared<GradientSum>()};
  }
  return entry.sum;
}

absl::StatusOr<Tensor> ContextState::GradientOf(Leaf& leaf) const {
  const MutexLock lock(mutex_);
  TANDEM_RETURN_IF_ERROR(status_);
  if (const auto found = contents_.sums.find(&leaf);
      found != contents_.sums.end()) {
    if (std::optional<Tensor> sum = found->second.sum->get()) {
      return *std::move(sum);
    }
  }
  return absl::NotFoundError(
      absl::StrFormat("%s has no gradient in this context", leaf.name()));
}

const rpc::internal::AgentInterface* ContextState::agent() const {
  return &rpc::internal::ClientAccess::AgentOf(registry_->client());
}

void ContextState::RecordAbort(Id pass, const absl::Status& why) {
  const MutexLock lock(mutex_);
  if (status_.ok()) contents_.aborts[pass] = why;
}

absl::Status ContextState::AbortOf(Id pass) const {
  const MutexLock lock(mutex_);
  const auto found = contents_.aborts.find(pass);
  return found != contents_.aborts.end() ? found->second : absl::OkStatus();
}

void ContextState::End(const absl::Status& why) {
  // Destroyed after the lock is released, since a graph holds user objects.
  Contents contents;
  const MutexLock lock(mutex_);
  status_.Update(why);
  std::swap(contents, contents_);
}

}  // namespace tandem::autograd::distributed
