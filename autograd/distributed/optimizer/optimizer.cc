// Implements DistributedOptimizer (autograd/distributed/optimizer.h), and the
// handlers that it calls on the parameters' owners (handlers.h).

#include "tandem/autograd/distributed/optimizer.h"

#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>

#include "tandem/autograd/distributed/optimizer/handlers.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::autograd::distributed {
namespace {

namespace rpc = c10d::rpc;
using Parameters = std::vector<rpc::Remote<Variable>>;
// The local optimizer on one owner, for the parameters that live there.
using Shard = rpc::Remote<std::unique_ptr<Optimizer>>;

// The names of the handlers. The first two create a shard, and the last steps
// one.
constexpr std::string_view kSgd = "autograd/sgd";
constexpr std::string_view kAdam = "autograd/adam";
constexpr std::string_view kStep = "autograd/step";

// Asks `owner` to create a shard for `parameters`; there is an overload for
// each rule. The options are sent field by field, through a structured binding
// so that adding a field breaks the build here.
Future<Shard> NewShard(const rpc::Client& client, int owner,
                       const Parameters& parameters,
                       const SgdOptions& options) {
  const auto& [rate, momentum, decay, nesterov] = options;
  return client.Call<Shard>(owner, kSgd, parameters, rate, momentum, decay,
                            nesterov);
}

Future<Shard> NewShard(const rpc::Client& client, int owner,
                       const Parameters& parameters,
                       const AdamOptions& options) {
  const auto& [rate, beta1, beta2, epsilon, decay, decouple] = options;
  return client.Call<Shard>(owner, kAdam, parameters, rate, beta1, beta2,
                            epsilon, decay, decouple);
}

// Returns the handler that NewShard calls. It rebuilds `Options` from `Fields`,
// creates an optimizer of type `Kind`, and keeps it on this worker.
template <typename Kind, typename Options, typename... Fields>
auto ShardCreationHandler(const rpc::Client& client) {
  return [client](const Parameters& parameters,
                  Fields... fields) -> absl::StatusOr<Shard> {
    Variables local;
    for (const rpc::Remote<Variable>& parameter : parameters) {
      TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<Variable> variable,
                              parameter.Local());
      local.push_back(*variable);
    }
    std::unique_ptr<Optimizer> optimizer =
        std::make_unique<Kind>(std::move(local), Options{fields...});
    // Asking for the state makes the optimizer validate its options.
    TANDEM_RETURN_IF_ERROR(optimizer->state().status());
    return client.Keep(std::move(optimizer));
  };
}

// Steps a shard on its owner, with the gradients in the call's context. A
// parameter that has no gradient there is skipped.
absl::Status StepShard(const Shard& shard, double learning_rate) {
  TANDEM_ASSIGN_OR_RETURN(const Context context, Context::Current());
  TANDEM_ASSIGN_OR_RETURN(const auto optimizer, shard.Local());
  std::vector<std::optional<Tensor>> gradients;
  for (const Variable& parameter : (*optimizer)->parameters()) {
    const absl::StatusOr<Tensor> gradient = context.grad(parameter);
    if (!absl::IsNotFound(gradient.status())) {
      TANDEM_RETURN_IF_ERROR(gradient.status());
    }
    gradients.push_back(gradient.ok() ? std::optional(*gradient)
                                      : std::nullopt);
  }
  (*optimizer)->set_learning_rate(learning_rate);
  return (*optimizer)->Step(gradients);
}

}  // namespace

absl::Status RegisterOptimizerHandlers(rpc::Agent& agent) {
  TANDEM_RETURN_IF_ERROR(agent.Register(
      kSgd, ShardCreationHandler<Sgd, SgdOptions, double, double, double, bool>(
                agent)));
  TANDEM_RETURN_IF_ERROR(agent.Register(
      kAdam, ShardCreationHandler<Adam, AdamOptions, double, double, double,
                                  double, double, bool>(agent)));
  // One mutex covers all of this worker's shards, which may share parameters.
  return agent.Register(kStep, [step_mutex = std::make_shared<Mutex>()](
                                   const Shard& shard, double learning_rate) {
    const MutexLock lock(*step_mutex);
    return StepShard(shard, learning_rate);
  });
}

absl::StatusOr<DistributedOptimizer> DistributedOptimizer::Create(
    const Runtime& runtime, absl::Span<const rpc::Remote<Variable>> parameters,
    const Rule& rule) {
  std::map<int, Parameters> by_owner;
  for (const rpc::Remote<Variable>& parameter : parameters) {
    if (parameter.owner() < 0) {
      return InvalidArgument(
          "DistributedOptimizer: a Remote refers to nothing");
    }
    by_owner[parameter.owner()].push_back(parameter);
  }
  return std::visit(
      [&](const auto& options) -> absl::StatusOr<DistributedOptimizer> {
        DistributedOptimizer optimizer(runtime.client(), options.learning_rate);
        std::vector<Future<Shard>> shards;
        shards.reserve(by_owner.size());
        for (const auto& [owner, owned] : by_owner) {
          shards.push_back(NewShard(runtime.client(), owner, owned, options));
        }
        TANDEM_ASSIGN_OR_RETURN(optimizer.shards_,
                                Collect(std::move(shards)).Wait());
        return optimizer;
      },
      rule);
}

absl::Status DistributedOptimizer::Step(const Context& context) const {
  TANDEM_RETURN_IF_ERROR(context.status());
  const Context::Scope entered = context.Enter();
  std::vector<Future<>> steps;
  steps.reserve(shards_.size());
  for (const Shard& shard : shards_) {
    steps.push_back(client_.Call(shard.owner(), kStep, shard, learning_rate_));
  }
  absl::Status status;
  for (const Future<>& step : steps) status.Update(step.Wait());
  return status;
}

}  // namespace tandem::autograd::distributed
