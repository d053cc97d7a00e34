// Data-parallel training in one object, whose optimizer is replicated or
// sharded by one option. See docs/guides/sharding.md.

#ifndef TANDEM_AUTOGRAD_DDP_OPTIMIZER_H_
#define TANDEM_AUTOGRAD_DDP_OPTIMIZER_H_

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/autograd/ddp/reducer.h"      // IWYU pragma: export
#include "tandem/autograd/ddp/tensor_part.h"  // IWYU pragma: export
#include "tandem/autograd/optimizers.h"       // IWYU pragma: export
#include "tandem/c10d/process_group.h"

namespace tandem::autograd::ddp {

struct DataParallelOptimizerOptions {
  // Whether each rank keeps only its share of the gradients and of the
  // optimizer's state, like ZeRO stage 2. All ranks must agree on it.
  //
  // Sharding needs contiguous parameters on the CPU that share no memory, and
  // Sgd, Adam or AdamW. The parameters' grad() is then nullopt.
  bool shard = false;

  // With `shard`, a gradient is reduced in pieces of whole rows, of at most
  // about this many bytes. A rank takes four times the largest piece from the
  // group's memory. All ranks use rank 0's value.
  size_t piece_bytes = size_t{4} << 20;

  ReducerOptions reducer;  // Without `shard`: as for DataParallel.
};

// An optimizer that keeps the replicas of a model identical across the ranks of
// a group.
//
// While it lives, a Backward that reaches any of its parameters averages their
// gradients over the ranks, by the rules of DataParallel. Several passes before
// one Step add up. Sharding changes the results only by the order in which sums
// are rounded.
//
// Every rank must make the same calls, between passes. Thread-compatible.
class DataParallelOptimizer {
 public:
  // Takes `optimizer`, which must not have made a step yet. Checks that all
  // ranks have parameters of the same shapes and types, and overwrites them
  // with rank 0's values.
  static absl::StatusOr<std::unique_ptr<DataParallelOptimizer>> Create(
      const c10d::ProcessGroup& group, std::unique_ptr<Optimizer> optimizer,
      const DataParallelOptimizerOptions& options = {});

  virtual ~DataParallelOptimizer() = default;

  // These do what the methods of Optimizer do, for the averaged gradients.
  virtual absl::Status Step() = 0;
  virtual absl::StatusOr<double> ClipGradientNorm(double max_norm) = 0;
  void ClearGrads() { optimizer_->ClearGrads(); }
  double learning_rate() const { return optimizer_->learning_rate(); }
  void set_learning_rate(double rate) { optimizer_->set_learning_rate(rate); }

  // Returns what this rank holds of the parameters and of the optimizer's
  // state, for a CheckpointFolder to save or restore. The tensors are called
  // "model/NAME" and, for example, "optimizer/NAME/exp_avg". NAME is the
  // parameter's name, or its index if it has none; no two may be the same.
  absl::StatusOr<std::vector<TensorPart>> state() const;

 protected:
  explicit DataParallelOptimizer(std::shared_ptr<Optimizer> optimizer)
      : optimizer_(std::move(optimizer)) {}

  Optimizer& optimizer() const { return *optimizer_; }

 private:
  friend class ElasticTrainer;

  // Fails if `optimizer` is null, has a wrong option, or has made a step.
  static absl::Status CheckUnused(const Optimizer* optimizer);

  // Works like Create, but overwrites nothing, and so takes an optimizer that
  // has been used.
  static absl::StatusOr<std::unique_ptr<DataParallelOptimizer>>
  CreateWithoutBroadcast(const c10d::ProcessGroup& group,
                         const std::shared_ptr<Optimizer>& optimizer,
                         const DataParallelOptimizerOptions& options);

  // Returns what this rank holds of the optimizer's state for one parameter.
  // Each part has only the name of its kind, such as "exp_avg".
  virtual std::vector<TensorPart> StateOf(size_t index) const = 0;

  // Allocates the optimizer's state. Create calls it once, so that a lack of
  // memory shows at once, and no later step needs more than the first.
  virtual absl::Status AllocateState() = 0;

  const std::shared_ptr<Optimizer> optimizer_;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_OPTIMIZER_H_
