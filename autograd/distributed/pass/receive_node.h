#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_PASS_RECEIVE_NODE_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_PASS_RECEIVE_NODE_H_

#include <memory>
#include <string_view>

#include "tandem/autograd/distributed/context/context_state.h"
#include "tandem/autograd/engine/engine.h"

namespace tandem::autograd::distributed {

// The history of a value that came in a message: it returns the gradient to
// the worker that made the send. To the engine it is a leaf, so that happens as
// early as it can.
class ReceiveNode final : public engine::Node {
 public:
  // With no context, a pass that reaches it fails.
  ReceiveNode(const std::shared_ptr<ContextState>& context, Id send)
      : context_(context), send_(send) {}

  std::string_view name() const override { return "Receive"; }
  std::shared_ptr<ContextState> context() const { return context_.lock(); }
  Id send() const { return send_; }

 private:
  absl::Status CheckPrunable() const override;
  absl::Status Expect(engine::Pass& pass) override;
  absl::Status Apply(engine::Step& step) override;
  bool RunsWithoutGradient() const override { return true; }

  const std::weak_ptr<ContextState> context_;
  const Id send_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_PASS_RECEIVE_NODE_H_
