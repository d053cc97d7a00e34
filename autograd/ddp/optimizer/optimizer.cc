// Implements autograd/ddp/optimizer.h, and its replicated form.

#include "tandem/autograd/ddp/optimizer.h"

#include <set>

#include "tandem/autograd/ddp/data_parallel.h"
#include "tandem/autograd/ddp/optimizer/sharded_optimizer.h"
#include "tandem/autograd/ddp/reducer/metadata_collectives.h"
#include "tandem/autograd/ddp/replica/replica.h"
#include "tandem/autograd/graph/leaf.h"
#include "tandem/autograd/graph/variable_access.h"
#include "tandem/autograd/optim/optimizer_access.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// Every rank has all the averaged gradients, and makes the whole step.
class ReplicatedOptimizer final : public DataParallelOptimizer {
 public:
  ReplicatedOptimizer(std::shared_ptr<Optimizer> optimizer,
                      DataParallel parallel)
      : DataParallelOptimizer(std::move(optimizer)),
        parallel_(std::move(parallel)) {}

  // The gradients are dropped first, or DataParallel would copy them out of its
  // buckets.
  ~ReplicatedOptimizer() override { ClearGrads(); }

  absl::Status Step() override { return optimizer().Step(); }
  absl::StatusOr<double> ClipGradientNorm(double max_norm) override {
    return optimizer().ClipGradientNorm(max_norm);
  }

 private:
  std::vector<TensorPart> StateOf(size_t index) const override {
    const OptimizerAccess access(optimizer());
    std::vector<TensorPart> parts;
    for (const Tensor& tensor : access.states()[index]) {
      parts.push_back(
          TensorPart::Replicated(access.StateName(parts.size()), tensor));
    }
    return parts;
  }

  absl::Status AllocateState() override { return optimizer().state().status(); }

  const DataParallel parallel_;
};

// Fails on all ranks unless they agree on whether to shard.
absl::Status CheckAllShardOrNone(const c10d::ProcessGroup& group, bool shard) {
  TANDEM_ASSIGN_OR_RETURN(const MetadataCollectives metadata,
                          MetadataCollectives::Create(group));
  TANDEM_ASSIGN_OR_RETURN(
      const MetadataCollectives::Numbers sharding,
      metadata.AllReduceAndWait({shard ? 1 : 0}, ReduceOp::kSum));
  if (sharding[0] == 0 || sharding[0] == group.size()) return absl::OkStatus();
  return FailedPrecondition("only %d of the %d ranks have the option shard",
                            sharding[0], group.size());
}

absl::StatusOr<std::unique_ptr<DataParallelOptimizer>> CreateOptimizer(
    const c10d::ProcessGroup& group,
    const std::shared_ptr<Optimizer>& optimizer,
    const DataParallelOptimizerOptions& options) {
  TANDEM_RETURN_IF_ERROR(CheckAllShardOrNone(group, options.shard));
  if (options.shard) {
    return CreateShardedOptimizer(group, optimizer, options.piece_bytes);
  }
  TANDEM_ASSIGN_OR_RETURN(DataParallel parallel,
                          DataParallel::CreateWithoutBroadcast(
                              group, optimizer->parameters(), options.reducer));
  return std::make_unique<ReplicatedOptimizer>(optimizer, std::move(parallel));
}

// Overwrites `parameters` with the values of rank 0.
absl::Status BroadcastParameters(const c10d::ProcessGroup& group,
                                 const Variables& parameters) {
  TANDEM_ASSIGN_OR_RETURN(const Replica replica, Replica::Of(parameters, {}));
  for (const Tensor& weight : replica.weights) {
    TANDEM_RETURN_IF_ERROR(group.Broadcast(weight, 0).Wait());
  }
  // Strided tensors were packed in the group's memory for their broadcast.
  group.TrimMemory();
  return absl::OkStatus();
}

}  // namespace

absl::Status DataParallelOptimizer::CheckUnused(const Optimizer* optimizer) {
  if (optimizer == nullptr) return InvalidArgument("the optimizer is null");
  const OptimizerAccess access(*optimizer);
  TANDEM_RETURN_IF_ERROR(Annotate(access.Check(), access.name()));
  if (access.states().empty()) return absl::OkStatus();
  return FailedPrecondition(
      "the optimizer has been used, so its state may differ between the ranks");
}

absl::StatusOr<std::unique_ptr<DataParallelOptimizer>>
DataParallelOptimizer::Create(const c10d::ProcessGroup& group,
                              std::unique_ptr<Optimizer> optimizer,
                              const DataParallelOptimizerOptions& options) {
  const auto abort_on_error = [&](const absl::Status& error) {
    return Annotate(AbortGroupOnError(group, error), "DataParallelOptimizer");
  };
  TANDEM_RETURN_IF_ERROR(abort_on_error(CheckUnused(optimizer.get())));
  TANDEM_ASSIGN_OR_RETURN(
      auto created,
      CreateWithoutBroadcast(group, std::move(optimizer), options));
  TANDEM_RETURN_IF_ERROR(abort_on_error(
      BroadcastParameters(group, created->optimizer().parameters())));
  return created;
}

absl::StatusOr<std::unique_ptr<DataParallelOptimizer>>
DataParallelOptimizer::CreateWithoutBroadcast(
    const c10d::ProcessGroup& group,
    const std::shared_ptr<Optimizer>& optimizer,
    const DataParallelOptimizerOptions& options) {
  auto created = CreateOptimizer(group, optimizer, options);
  TANDEM_RETURN_IF_ERROR(Annotate(
      created.ok() ? AbortGroupOnError(group, (*created)->AllocateState())
                   : created.status(),
      "DataParallelOptimizer"));
  return created;
}

absl::StatusOr<std::vector<TensorPart>> DataParallelOptimizer::state() const {
  std::vector<TensorPart> parts;
  std::set<std::string> names;
  for (size_t index = 0; index < optimizer_->parameters().size(); ++index) {
    const Variable& parameter = optimizer_->parameters()[index];
    std::string name = VariableAccess::LeafOf(parameter)->parameter_name();
    if (name.empty()) name = std::to_string(index);
    if (!names.insert(name).second) {
      return InvalidArgument("two parameters are called %s", name);
    }
    parts.push_back(TensorPart::Replicated("model/" + name, parameter.value()));
    for (TensorPart& part : StateOf(index)) {
      part.name = absl::StrFormat("optimizer/%s/%s", name, part.name);
      parts.push_back(std::move(part));
    }
  }
  return parts;
}

}  // namespace tandem::autograd::ddp
