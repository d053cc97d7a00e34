#ifndef TANDEM_AUTOGRAD_GRAPH_GRADIENT_SUM_H_
#define TANDEM_AUTOGRAD_GRAPH_GRADIENT_SUM_H_

#include <optional>

#include "absl/status/status.h"
#include "tandem/autograd/graph/deferred_gradient.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/tensor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd {

// The running sum of one parameter's gradients. It is empty at first.
//
// Thread-safe.
class GradientSum {
 public:
  // Adds `gradient` to the sum. `op_context` is the parameter's, and `gradient`
  // must be ready on its stream. If the sum is empty and `can_take` is set,
  // `gradient` itself becomes the sum, and later calls write to it; otherwise
  // it is copied.
  absl::Status Add(const OpContext& op_context, const Tensor& gradient,
                   bool can_take);

  // Adds `gradient` in place if there is a sum, and otherwise evaluates it.
  absl::Status Add(const internal::DeferredGradient& gradient);

  // Returns the sum itself, not a copy, or nullopt if it is empty.
  std::optional<Tensor> get() const;

  // Sets the sum to `sum`, and returns the previous one.
  std::optional<Tensor> Replace(std::optional<Tensor> sum);

 private:
  mutable Mutex mutex_;
  std::optional<Tensor> sum_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAPH_GRADIENT_SUM_H_
