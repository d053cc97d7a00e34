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

// Steps parameters where they live, by the gradients that a context has there.
// It keeps an ordinary optimizer on each of their owners.
//
// A worker makes one step at a time, whoever asks. It does not hold up its
// other handlers or passes for that, so those must not be using the parameters.
//
// Move-only and thread-compatible.
class DistributedOptimizer {
 public:
  using Rule = std::variant<SgdOptions, AdamOptions>;

  static absl::StatusOr<DistributedOptimizer> Create(
      const Runtime& runtime,
      absl::Span<const c10d::rpc::Remote<Variable>> parameters,
      const Rule& rule);

  DistributedOptimizer(DistributedOptimizer&&) = default;
  DistributedOptimizer& operator=(DistributedOptimizer&&) = default;

  // Returns when every owner has answered. After an error, some may have
  // stepped.
  absl::Status Step(const Context& context) const;

  double learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate) { learning_rate_ = rate; }

 private:
  DistributedOptimizer(c10d::rpc::Client client, double learning_rate)
      : client_(std::move(client)), learning_rate_(learning_rate) {}

  c10d::rpc::Client client_;
  double learning_rate_;
  std::vector<c10d::rpc::Remote<std::unique_ptr<Optimizer>>> shards_;
};

// For Tandem's own components. Runtime::Create calls it, to register what the
// owners run.
absl::Status ServeOptimizers(c10d::rpc::Agent& agent);

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_OPTIMIZER_H_
