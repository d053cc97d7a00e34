#ifndef TANDEM_AUTOGRAD_GRAPH_GRADIENT_SUM_H_
#define TANDEM_AUTOGRAD_GRAPH_GRADIENT_SUM_H_

#include <optional>

#include "absl/status/status.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/core/tensor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd {

// The sum of the gradients of one parameter. It starts with none.
//
// Thread-safe.
class GradientSum {
 public:
  // `gradient` is ready at `place`, the parameter's. If `can_take`, it may
  // become the sum, and so be written.
  absl::Status Add(const OpContext& op_context, const Tensor& gradient,
                   bool can_take);

  std::optional<Tensor> get() const;

  // Returns the one that it had.
  std::optional<Tensor> Replace(std::optional<Tensor> sum);

 private:
  mutable Mutex mutex_;
  std::optional<Tensor> sum_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_GRAPH_GRADIENT_SUM_H_
