#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_RECEIVE_NODE_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_RECEIVE_NODE_H_

#include <string_view>

#include "tandem/autograd/distributed/protocol.h"
#include "tandem/autograd/engine/engine.h"

namespace tandem::autograd::distributed {

// The history of a value that came in a message: it returns the gradient to
// the worker that made the send. To the engine it is a leaf, so that happens as
// early as it can.
class ReceiveNode final : public engine::Node {
 public:
  // For a value that was sent outside any. A pass that reaches it fails.
  static constexpr Id kNoContext = 0;

  ReceiveNode(Id context, Id send) : context_(context), send_(send) {}

  std::string_view name() const override { return "Receive"; }
  Id context() const { return context_; }
  Id send() const { return send_; }

 private:
  absl::Status Expect(engine::Pass& pass) override;
  absl::Status Apply(engine::Step& step) override;
  bool RunsWithoutGradient() const override { return true; }

  const Id context_;
  const Id send_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_RECEIVE_NODE_H_
