// Data-parallel training that goes on when ranks are lost, and takes in the
// processes that replace them. See docs/guides/healing.md.

#ifndef TANDEM_AUTOGRAD_DDP_ELASTIC_TRAINER_H_
#define TANDEM_AUTOGRAD_DDP_ELASTIC_TRAINER_H_

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/autograd/ddp/checkpoint_folder.h"  // IWYU pragma: export
#include "tandem/autograd/ddp/optimizer.h"          // IWYU pragma: export
#include "tandem/c10d/process_group.h"

namespace tandem::autograd::ddp {

// Every rank must give the same options, and tensors of the same shapes.
struct ElasticOptions {
  DataParallelOptimizerOptions data_parallel;

  // State that the optimizer does not have, such as frozen weights or running
  // statistics, by name. It is handed to joiners and kept in checkpoints.
  std::map<std::string, Tensor> buffers;

  // The path of a CheckpointFolder, or empty for none. The job starts from its
  // latest checkpoint, and saves one every `checkpoint_every` steps and after
  // the last. A sharded job needs it in order to lose or admit a rank.
  std::string checkpoint_folder;
  int64_t checkpoint_every = 100;

  // As in c10d::GrowOptions.
  int min_size = 1;
  int max_size = std::numeric_limits<int>::max();
  absl::Duration patience = absl::Seconds(30);

  // How many failures the job recovers from with no step made between them.
  // With 0, the first failure ends it.
  int max_failures_in_a_row = 10;
};

// What ElasticTrainer::Run calls. Only `compute_gradients` is required.
struct TrainingLoop {
  int64_t steps = 0;  // Training ends when step() has reached this.

  // Runs the forward and backward passes for step number step(), on this rank's
  // share of the data. It is called again for the same step if a rank is lost
  // before the step is applied. It may issue collectives on group().
  std::function<absl::Status()> compute_gradients;

  // Runs on this rank once it has applied a step. It must issue no collective.
  std::function<void()> after_step;

  // Runs whenever all ranks of a new group have the same state, the first group
  // included. `cause` is the failure that ended the group before, or OK. It may
  // issue collectives.
  std::function<absl::Status(const absl::Status& cause)> after_new_group;

  // Runs after the last step, for the job's final collectives. It is called
  // again if a rank is lost before all have finished it.
  std::function<absl::Status()> finish;

  // These carry the program's own state as of step(), such as a history of
  // losses, to a joiner or through a checkpoint.
  std::function<std::map<std::string, std::string>()> save_metadata;
  std::function<absl::Status(const CheckpointInfo&)> load_metadata;
};

// Runs a data-parallel training loop on a job whose members change.
//
// When a rank is lost, the survivors regroup and keep their state. A step is
// applied on all of them or on none. After each step they admit any process
// that waits to join, which gets the parameters, the optimizer's state, the
// learning rate and the step from a live rank.
//
// With sharded state, a lost rank takes its shard with it, so the job goes back
// to its last checkpoint. It saves one whenever it admits a process.
//
// Thread-compatible. The callbacks run on the thread that calls Run.
class ElasticTrainer {
 public:
  // `group` is the job's first group, or the one that this process has joined.
  // `optimizer` must not have made a step. Run reports any wrong argument.
  ElasticTrainer(c10d::ProcessGroup group, std::unique_ptr<Optimizer> optimizer,
                 ElasticOptions options = {});
  ~ElasticTrainer();

  // Trains until the last step. Every rank calls it once. Unless there is a
  // checkpoint, the job starts from rank 0's parameters.
  //
  // An error means that this rank is out of the job, and its group is closed.
  // The other ranks take that for its loss. It is Aborted if they had already
  // gone on without this rank.
  absl::Status Run(const TrainingLoop& loop);

  // Admits processes until the group has `size` ranks, and returns true; or
  // returns false after `timeout`. Call it on every rank, as the first thing in
  // `compute_gradients` or `finish`, since a joiner starts there.
  absl::StatusOr<bool> AwaitRanks(int size, absl::Duration timeout);

  // Returns the current group. Its rank and size change with its members, so
  // keep neither them nor a copy of the handle from one step to the next.
  const c10d::ProcessGroup& group() const;

  // Returns how many steps the job has applied.
  int64_t step() const;

  // Returns the optimizer on the current group, for `compute_gradients` to clip
  // the gradients or set the learning rate. The trainer calls its Step.
  DataParallelOptimizer& optimizer() const;

 private:
  class Impl;

  const std::unique_ptr<Impl> impl_;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_ELASTIC_TRAINER_H_
