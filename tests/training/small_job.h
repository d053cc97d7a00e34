// A small data-parallel job, for the tests of sharding and of checkpoints.

#ifndef TANDEM_TESTS_TRAINING_SMALL_JOB_H_
#define TANDEM_TESTS_TRAINING_SMALL_JOB_H_

#include <memory>
#include <random>
#include <vector>

#include "tandem/autograd/ddp/optimizer.h"
#include "tandem/autograd/nn.h"
#include "tandem/autograd/testing/helpers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {

using autograd::ddp::DataParallelOptimizer;

// A model with a tied table, a matrix, a slice, a scalar, an empty parameter
// and an unused one, and its AdamW. When sharded, the larger parameters are
// several pieces, and some ranks' shards are empty.
struct SmallJob {
  // The ranks draw different weights, and all get those of rank 0's `seed`.
  static absl::StatusOr<SmallJob> Create(const c10d::ProcessGroup& group,
                                         bool shard, int seed = 0) {
    SmallJob job = {group};
    std::mt19937 random(seed + group.rank());
    for (const auto& [name, shape] :
         std::vector<std::pair<std::string, Dims>>{{"table", {11, 5}},
                                                   {"positions", {7, 5}},
                                                   {"unused", {2}},
                                                   {"empty", {0, 3}},
                                                   {"matrix", {5, 5}},
                                                   {"gain", {}}}) {
      TANDEM_RETURN_IF_ERROR(job.p.Add(name, Random<float>(shape, random)));
    }
    const autograd::AdamWOptions options = {
        .learning_rate = 0.05, .groups = {{{job.p["matrix"]}, 2, 0.5}}};
    TANDEM_ASSIGN_OR_RETURN(
        job.optimizer,
        DataParallelOptimizer::Create(
            group,
            std::make_unique<autograd::AdamW>(job.p.variables(), options),
            {.shard = shard, .piece_bytes = 64}));
    return job;
  }

  // Returns the loss on the batch that `seed` gives.
  Variable Loss(int seed) const {
    const Tensor tokens =
        TensorOf<int64_t>({3}, {seed % 11, seed * 7 % 11, 10});
    const Variable x =
        Embedding(p["table"], tokens) + Slice(p["positions"], 0, 2, 5);
    return autograd::nn::LinearCrossEntropy(
               Tanh(autograd::nn::Linear(x, p["matrix"])) * p["gain"],
               p["table"], tokens) +
           Sum(p["empty"]);
  }

  absl::Status Step(int seed) const {
    TANDEM_RETURN_IF_ERROR(Backward(Loss(seed)));
    return Update();
  }

  absl::Status Update() const {
    TANDEM_RETURN_IF_ERROR(optimizer->Step());
    optimizer->ClearGrads();
    return absl::OkStatus();
  }

  // Returns the elements of all the parameters.
  std::vector<double> Weights() const {
    std::vector<double> all;
    for (const Variable& parameter : p.variables()) {
      std::ranges::copy(Values(parameter), std::back_inserter(all));
    }
    return all;
  }

  c10d::ProcessGroup group;
  autograd::nn::NamedParameters p;
  std::unique_ptr<DataParallelOptimizer> optimizer;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_TRAINING_SMALL_JOB_H_
