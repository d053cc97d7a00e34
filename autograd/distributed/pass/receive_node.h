#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_PASS_RECEIVE_NODE_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_PASS_RECEIVE_NODE_H_

#include <memory>
#include <string_view>

#include "tandem/autograd/distributed/context/context_state.h"
#include "tandem/autograd/engine/engine.h"

namespace tandem::autograd::distributed {

// The history of a Variable that arrived by RPC. Its backward step sends the
// gradient to the worker that sent the Variable. It has no edges, so the engine
// treats it as a leaf and runs it as early as it can.
class ReceiveNode final : public engine::Node {
 public:
  // `send` is the sender's id for the Variable. `context` is null if it was
  // sent outside any context, and then a pass that reaches this node fails.
  ReceiveNode(const std::shared_ptr<ContextState>& context, Id send)
      : context_(context), send_(send) {}

  std::string_view name() const override { return "Receive"; }

  // Returns the context that the Variable was received in, or null if there was
  // none or it has been destroyed.
  std::shared_ptr<ContextState> context() const { return context_.lock(); }
  Id send() const { return send_; }

 private:
  // Always fails. A pass for selected inputs cannot skip this node, since a
  // path to one of the inputs may go on through the other worker.
  absl::Status CheckPrunable() const override;

  // Fails unless `pass` belongs to a distributed pass.
  absl::Status Expect(engine::Pass& pass) override;

  // Sends the gradient. The step finishes when the sender has acknowledged it,
  // and the engine runs other nodes meanwhile.
  absl::Status Apply(engine::Step& step) override;

  // The sender waits for a message even if there is no gradient.
  bool RunsWithoutGradient() const override { return true; }

  // Weak, since the context's sends may hold this node through their histories.
  const std::weak_ptr<ContextState> context_;
  const Id send_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_PASS_RECEIVE_NODE_H_
