#include "tandem/autograd/distributed/pass/receive_node.h"

#include <optional>

#include "tandem/autograd/distributed/pass/worker_pass.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::distributed {
namespace {

// Returns the worker pass that is running `pass`, or null if it is a local
// pass.
WorkerPass* WorkerPassOf(const engine::Pass& pass) {
  return dynamic_cast<WorkerPass*>(pass.options().attachment);
}

}  // namespace

absl::Status ReceiveNode::Expect(engine::Pass& pass) {
  return WorkerPassOf(pass) != nullptr ? absl::OkStatus() : CheckPrunable();
}

absl::Status ReceiveNode::CheckPrunable() const {
  return FailedPrecondition(
      "this pass reaches a value that came by RPC from rank %d; make the call "
      "in a context and use Context::Backward, or Detach it",
      CreatorRank(send_));
}

absl::Status ReceiveNode::Apply(engine::Step& step) {
  std::optional<Tensor> gradient;
  if (step.results()[0]) {
    gradient = Variable::FromGradient(std::move(step.results()[0])).value();
  }
  const Future<> delivered =
      WorkerPassOf(step.pass())->SendGradient(send_, gradient);
  step.FinishLater(delivered.Then([] { return engine::Gradients(); }));
  return absl::OkStatus();
}

}  // namespace tandem::autograd::distributed
