#ifndef TANDEM_AUTOGRAD_GRAPH_LEAF_H_
#define TANDEM_AUTOGRAD_GRAPH_LEAF_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/autograd/graph/gradient_sum.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/tensor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd {

class Leaf;

// Attached to a pass, it takes the gradients of that pass and of those nested
// in it, in place of the leaves.
class GradientSink : public engine::Attachment {
 public:
  // Null if `pass` has none.
  static GradientSink* Of(engine::Pass& pass) {
    return dynamic_cast<GradientSink*>(pass.outermost().options().attachment);
  }

  // See GradientSum::Add.
  virtual absl::Status Add(Leaf& leaf, const Tensor& gradient,
                           bool can_take) = 0;
};

// Someone who keeps a parameter's gradient in memory of their own, and acts on
// it there. A leaf calls it under no lock, from any thread.
class GradientOwner {
 public:
  virtual ~GradientOwner() = default;

  // See engine::Node::Expect.
  virtual absl::Status Expect(engine::Pass& pass) = 0;

  // `gradient` is ready on the parameter's stream.
  virtual absl::Status Add(engine::Pass& pass, const Tensor& gradient) = 0;

  virtual std::optional<Tensor> grad() = 0;
  virtual void Clear() = 0;
};

// The node at which a parameter's gradient ends, and is kept.
//
// Thread-safe.
class Leaf final : public engine::Node {
 public:
  Leaf(const Tensor& value, std::string_view name);

  std::string_view name() const override { return description_; }

  // What the user called the parameter, if anything.
  const std::string& own_name() const { return own_name_; }

  const OpContext& op_context() const { return op_context_; }

  std::optional<Tensor> grad();
  void Clear();

  // Hands the gradient over, for as long as the caller keeps `keeper`. Returns
  // the one so far.
  absl::StatusOr<std::optional<Tensor>> Bind(
      const std::shared_ptr<GradientOwner>& keeper);

  // For a keeper that is ending.
  void HandBack(std::optional<Tensor> grad);

 private:
  absl::Status Expect(engine::Pass& pass) override;
  absl::Status Apply(engine::Step& step) override;

  std::shared_ptr<GradientOwner> keeper() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string own_name_;
  const std::string description_;
  const OpContext op_context_;
  GradientSum sum_;
  Mutex mutex_;
  std::weak_ptr<GradientOwner> keeper_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAPH_LEAF_H_
