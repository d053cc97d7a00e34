// Implements Codec<Variable>, from autograd/distributed/context.h.
//
// A Variable is sent as its tensor and a send id. The sender's context keeps
// the Variable's history under that id, and the receiver gives its copy a
// ReceiveNode with the same id. That pair links the two workers' graphs.

#include "tandem/autograd/distributed/context.h"
#include "tandem/autograd/distributed/context/context_state.h"
#include "tandem/autograd/distributed/pass/receive_node.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/scopes.h"

namespace tandem::c10d::rpc {
namespace {

using autograd::Variable;
using autograd::distributed::ContextState;
using autograd::distributed::Id;
using autograd::distributed::MakeId;
using autograd::distributed::ReceiveNode;
namespace engine = autograd::engine;

// Written in place of a send id for a Variable that needs no gradient.
constexpr Id kConstant = 0;
// Written for a Variable that needs a gradient but is sent outside any context.
// A backward pass that reaches the receiver's copy fails.
constexpr Id kUnrecorded = UINT64_MAX;

// Writes the tensor and the send id of `variable`, and records the send in the
// call's context if its gradient will be needed.
absl::Status WriteVariable(Writer& out, const Variable& variable) {
  TANDEM_RETURN_IF_ERROR(autograd::VariableAccess::CheckIntact(variable));
  // A request obeys the caller's NoGradScope. A reply does not, since it is
  // written by whichever thread completes the handler's future.
  const bool is_tracked = variable.requires_grad() &&
                          (out.is_reply() || autograd::internal::mode.records);
  const std::shared_ptr<ContextState> context =
      ContextState::From(out.baggage());
  if (!is_tracked || context == nullptr) {
    out.Write(variable.value(), is_tracked ? kUnrecorded : kConstant);
    return absl::OkStatus();
  }
  const autograd::GradScope records;
  // The gradient will arrive on the CPU, so record the copy from the device in
  // the history, which then copies the gradient back.
  const Variable sent = variable.value().storage().is_cpu()
                            ? variable
                            : CopyTo(variable, Allocator());
  TANDEM_RETURN_IF_ERROR(sent.status());
  TANDEM_ASSIGN_OR_RETURN(const Id send, context->AddSend(sent.edge()));
  out.Write(sent.value(), send);
  return absl::OkStatus();
}

}  // namespace

void Codec<Variable>::Write(Writer& out, const Variable& variable) {
  out.Fail(WriteVariable(out, variable));
}

void Codec<Variable>::Read(Reader& in, Variable& variable) {
  Tensor value;
  Id send = 0;
  in.Read(value, send);
  // The reply to a call made under NoGradScope holds only constants.
  if (dynamic_cast<const autograd::distributed::NoGradBaggage*>(
          in.baggage().get()) != nullptr) {
    send = kConstant;
  }
  engine::Edge edge;
  const std::shared_ptr<ContextState> context =
      ContextState::From(in.baggage());
  if (send == kUnrecorded) {
    edge.node = MakeRef<ReceiveNode>(nullptr, MakeId(in.peer(), 0));
  } else if (send != kConstant && context == nullptr) {
    in.Fail(
        FailedPrecondition("the call is in a context, but this worker has no "
                           "distributed::Runtime"));
  } else if (send != kConstant) {
    in.Fail(context->status());
    edge.node = MakeRef<ReceiveNode>(context, send);
  }
  variable = Variable::Computed(std::move(value), std::move(edge));
}

}  // namespace tandem::c10d::rpc
