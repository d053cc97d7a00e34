// How a Variable travels: its elements, and the id of its send.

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

// In place of a send.
constexpr Id kConstant = 0;
constexpr Id kUnrecorded = UINT64_MAX;

absl::Status WriteVariable(Writer& out, const Variable& variable) {
  TANDEM_RETURN_IF_ERROR(VariableAccess::CheckIntact(variable));
  // A reply may be written by any thread, whose scopes have nothing to do with
  // it.
  const bool is_tracked = variable.requires_grad() &&
                          (out.is_reply() || autograd::internal::mode.records);
  const std::shared_ptr<ContextState> context =
      ContextState::From(out.baggage());
  if (!is_tracked || context == nullptr) {
    out.Write(variable.value(), is_tracked ? kUnrecorded : kConstant);
    return absl::OkStatus();
  }
  const autograd::GradScope records;
  // Its gradient will arrive on the CPU too.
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
  if (dynamic_cast<const autograd::distributed::NoHistory*>(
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
