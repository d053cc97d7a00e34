// Implements Context, Runtime and ScopedContext, from
// autograd/distributed/context.h. The backward pass itself is in
// pass/backward.cc.

#include "tandem/autograd/distributed/context.h"

#include "tandem/autograd/distributed/context/registry.h"
#include "tandem/autograd/distributed/optimizer/handlers.h"
#include "tandem/autograd/graph/variable_access.h"

namespace tandem::autograd::distributed {

absl::StatusOr<Context> Context::Current() {
  std::shared_ptr<ContextState> state =
      ContextState::From(rpc::internal::BaggageScope::Current());
  if (state == nullptr) {
    return FailedPrecondition("this thread is in no context");
  }
  return Context(std::move(state));
}

uint64_t Context::id() const { return state_->id(); }

absl::Status Context::status() const {
  TANDEM_RETURN_IF_ERROR(state_->registry().CheckNotInherited());
  return state_->status();
}

Context::Scope Context::Enter() const { return Scope(state_); }

absl::Status Context::Backward(const Variable& loss,
                               const PassOptions& options) const {
  const Output output = {loss};
  return Backward({&output, 1}, options);
}

absl::StatusOr<Tensor> Context::grad(const Variable& parameter) const {
  TANDEM_RETURN_IF_ERROR(Annotate(CheckParameters({parameter}), "grad"));
  TANDEM_RETURN_IF_ERROR(state_->registry().CheckNotInherited());
  return state_->GradientOf(*VariableAccess::LeafOf(parameter));
}

absl::StatusOr<Runtime> Runtime::Create(rpc::Agent& agent,
                                        const RuntimeOptions& options) {
  const auto create = [&]() -> absl::StatusOr<std::shared_ptr<Registry>> {
    if (options.lease < absl::Milliseconds(1)) {
      return InvalidArgument("the lease must be at least 1ms, not %s",
                             absl::FormatDuration(options.lease));
    }
    TANDEM_ASSIGN_OR_RETURN(auto registry,
                            Registry::Create(agent, options.lease));
    TANDEM_RETURN_IF_ERROR(RegisterOptimizerHandlers(agent));
    return registry;
  };
  absl::StatusOr<std::shared_ptr<Registry>> registry = create();
  TANDEM_RETURN_IF_ERROR(
      Annotate(registry.status(), "cannot set up distributed autograd"));
  return Runtime(*std::move(registry));
}

size_t Runtime::num_contexts() const { return registry_->num_contexts(); }

bool Runtime::AwaitNoContexts(absl::Duration timeout) const {
  return registry_->AwaitNoContexts(Deadline::After(timeout));
}

const rpc::Client& Runtime::client() const { return registry_->client(); }

ScopedContext::ScopedContext(const Runtime& runtime)
    : Context(runtime.registry_->NewContext()),
      registry_(runtime.registry_),
      entered_(state_) {}

ScopedContext::~ScopedContext() { registry_->Release(id()); }

}  // namespace tandem::autograd::distributed
