// The leaves of a graph of Variables, and the two ways to divert the gradients
// that reach them: for one pass (GradientSink), or for one parameter
// (GradientOwner).

#ifndef TANDEM_AUTOGRAD_GRAPH_LEAF_H_
#define TANDEM_AUTOGRAD_GRAPH_LEAF_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/autograd/graph/deferred_gradient.h"
#include "tandem/autograd/graph/gradient_sum.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/tensor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd {

class Leaf;

// An attachment that receives the parameters' gradients from one pass, and from
// the passes nested in it, so that they do not reach grad(). Distributed
// autograd uses it to keep each context's gradients apart.
class GradientSink : public engine::Attachment {
 public:
  // Returns the sink of the outermost pass around `pass`, or null if it has
  // none.
  static GradientSink* Of(engine::Pass& pass) {
    return dynamic_cast<GradientSink*>(pass.outermost().options().attachment);
  }

  // Adds `gradient` to the sink's sum for `leaf`. The arguments are as for
  // GradientSum::Add.
  virtual absl::Status Add(Leaf& leaf, const Tensor& gradient,
                           bool can_take) = 0;
};

// Stores one parameter's gradient in place of its leaf. DataParallel uses it to
// put gradients straight into the buckets in which they are averaged.
//
// The leaf calls these methods from any thread, and holds no lock meanwhile.
class GradientOwner {
 public:
  virtual ~GradientOwner() = default;

  // Is called before any node runs in a pass that intends to reach the
  // parameter. See engine::Node::Expect.
  virtual absl::Status Expect(engine::Pass& pass) = 0;

  // Adds `gradient`, which is ready on the parameter's stream, to the stored
  // gradient.
  virtual absl::Status Add(engine::Pass& pass, const Tensor& gradient) = 0;
  virtual absl::Status Add(engine::Pass& pass,
                           const internal::DeferredGradient& gradient) = 0;

  // grad and Clear implement Variable::grad and Variable::ClearGrad.
  virtual std::optional<Tensor> grad() = 0;
  virtual void Clear() = 0;
};

// The node of a parameter, like PyTorch's AccumulateGrad. It adds each gradient
// that reaches it to the first of these that exists: the parameter's
// GradientOwner, the pass's GradientSink, or the leaf's own sum.
//
// Thread-safe.
class Leaf final : public engine::Node {
 public:
  Leaf(const Tensor& value, std::string_view name);

  std::string_view name() const override { return description_; }

  // Returns the name that was given to Variable::Parameter, which may be empty.
  const std::string& parameter_name() const { return parameter_name_; }

  // Returns the stream and allocator of the parameter's memory.
  const OpContext& op_context() const { return op_context_; }

  // Returns the owner's gradient if there is an owner, or else the leaf's own
  // sum.
  std::optional<Tensor> grad();

  // Clears both the owner's gradient and the leaf's own sum.
  void Clear();

  // Makes `owner` store the gradient for as long as the caller keeps `owner`
  // alive. Empties the leaf's own sum and returns what it held. Fails if the
  // leaf already has a live owner.
  absl::StatusOr<std::optional<Tensor>> SetOwner(
      const std::shared_ptr<GradientOwner>& owner);

  // Replaces the leaf's own sum. An owner that is being destroyed calls this to
  // give the gradient back.
  void SetOwnSum(std::optional<Tensor> grad);

 private:
  absl::Status Expect(engine::Pass& pass) override;
  absl::Status Apply(engine::Step& step) override;

  // Returns the owner, or null if there is none or it has been destroyed.
  std::shared_ptr<GradientOwner> owner() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string parameter_name_;
  const std::string description_;  // As "Parameter w float32[2, 3]".
  const OpContext op_context_;
  GradientSum sum_;
  Mutex mutex_;
  std::weak_ptr<GradientOwner> owner_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAPH_LEAF_H_
