#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_OPTIMIZER_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_OPTIMIZER_H_

#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/distributed/context.h"  // IWYU pragma: export
#include "tandem/autograd/optimizers.h"           // IWYU pragma: export

namespace tandem::autograd::distributed {

// Updates parameters on the workers that own them, using the gradients that a
// context holds there. It keeps an ordinary optimizer on each owner.
//
// A worker runs one optimizer step at a time, whichever worker asks for it. Its
// other handlers and passes keep running meanwhile, so they must not be using
// the parameters.
//
// Move-only and thread-compatible.
class DistributedOptimizer {
 public:
  // The update rule, SGD or Adam, with its options.
  using Rule = std::variant<SgdOptions, AdamOptions>;

  // Creates an optimizer on each worker that owns some of `parameters`, and
  // blocks until all have answered.
  static absl::StatusOr<DistributedOptimizer> Create(
      const Runtime& runtime,
      absl::Span<const c10d::rpc::Remote<Variable>> parameters,
      const Rule& rule);

  DistributedOptimizer(DistributedOptimizer&&) = default;
  DistributedOptimizer& operator=(DistributedOptimizer&&) = default;

  // Updates every parameter that has a gradient in `context`, and blocks until
  // every owner has answered. After an error, some owners may have stepped.
  absl::Status Step(const Context& context) const;

  // The learning rate is sent to the owners with each Step.
  double learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate) { learning_rate_ = rate; }

 private:
  DistributedOptimizer(c10d::rpc::Client client, double learning_rate)
      : client_(std::move(client)), learning_rate_(learning_rate) {}

  c10d::rpc::Client client_;
  double learning_rate_;

  // One optimizer on each owner, for the parameters there.
  std::vector<c10d::rpc::Remote<std::unique_ptr<Optimizer>>> shards_;
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_OPTIMIZER_H_
