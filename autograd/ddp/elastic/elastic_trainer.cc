// Implements autograd/ddp/elastic_trainer.h.
//
// A replicated step is committed in two phases. Once the gradients are averaged
// a rank is prepared, and it applies them only after one more collective, the
// Grow that follows every step. That collective succeeds on a rank only if all
// have reached it. So if any survivor of a failure has applied the step, every
// other is prepared, and applies it too from its own gradients. If none has,
// all drop their gradients. No survivor's state is ever overwritten.

#include "tandem/autograd/ddp/elastic_trainer.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "tandem/autograd/ddp/elastic/state_transfer.h"
#include "tandem/autograd/optim/optimizer_access.h"
#include "tandem/c10d/fault.h"
#include "tandem/core/os/back_off.h"
#include "tandem/core/status.h"

namespace tandem::autograd::ddp {
namespace {

// A rank offers a new group the step of which it has the whole state, or else
// one of these.
constexpr int64_t kOffersInitialValues = -1;  // Those that it was created with.
constexpr int64_t kOffersNothing = -2;

}  // namespace

class ElasticTrainer::Impl {
 public:
  Impl(c10d::ProcessGroup group, std::unique_ptr<Optimizer> optimizer,
       ElasticOptions options)
      : options_(std::move(options)),
        local_optimizer_(std::move(optimizer)),
        group_(std::move(group)),
        offer_(group_.epoch() > 0 && group_.parent_ranks().empty()
                   ? kOffersNothing
                   : kOffersInitialValues) {}

  const c10d::ProcessGroup& group() const { return group_; }
  int64_t step() const { return step_; }
  DataParallelOptimizer& optimizer() const { return *optimizer_; }

  absl::Status Run(const TrainingLoop& loop) {
    if (std::exchange(has_run_, true)) {
      return FailedPrecondition("ElasticTrainer: Run was called before");
    }
    loop_ = &loop;
    absl::Status status = CatchExceptions([&] { return TrainAndRecover(); });
    loop_ = nullptr;
    checkpoints_.reset();
    if (!status.ok()) {
      group_.Abort(MessageOf(status));
      group_.CloseOrAbort(absl::ZeroDuration()).IgnoreError();
    }
    return status;
  }

  absl::StatusOr<bool> AwaitRanks(int size, absl::Duration timeout) {
    if (loop_ == nullptr) {
      return FailedPrecondition("AwaitRanks: only Run's callbacks may call it");
    }
    const Deadline deadline = Deadline::After(timeout);
    const BackOff back_off(absl::Milliseconds(1), absl::Milliseconds(20));
    while (group_.size() < size) {
      TANDEM_ASSIGN_OR_RETURN(const bool has_grown, Admit());
      if (has_grown) continue;
      TANDEM_ASSIGN_OR_RETURN(
          const std::vector<int64_t> expired,
          GatherNumbers(group_, deadline.Expired() ? 1 : 0));
      if (std::ranges::count(expired, 1) > 0) return false;
      back_off.Sleep(deadline);
    }
    return true;
  }

 private:
  bool is_sharded() const { return options_.data_parallel.shard; }

  absl::Status CheckArguments() const {
    TANDEM_RETURN_IF_ERROR(
        DataParallelOptimizer::CheckUnused(local_optimizer_.get()));
    if (!loop_->compute_gradients) {
      return InvalidArgument("the loop has no compute_gradients");
    }
    if (options_.checkpoint_every < 1) {
      return InvalidArgument("checkpoint_every must be at least 1, not %d",
                             options_.checkpoint_every);
    }
    return absl::OkStatus();
  }

  absl::Status TrainAndRecover() {
    TANDEM_RETURN_IF_ERROR(Annotate(CheckArguments(), "ElasticTrainer"));
    absl::Status failure;
    while (true) {
      absl::Status status = StartOnGroup(failure);
      if (status.ok()) status = TrainToTheEnd();
      TANDEM_RETURN_IF_ERROR(CheckRecoverable(status));
      if (status.ok()) return status;
      failure = std::move(status);
      absl::StatusOr<c10d::ProcessGroup> survivors = group_.Regroup(
          {.patience = options_.patience, .min_size = options_.min_size});
      TANDEM_RETURN_IF_ERROR(
          Annotate(survivors.status(),
                   absl::StrFormat("%s; and then", failure.message())));
      group_ = *std::move(survivors);
    }
  }

  // Returns `status`, unless it is a failure from which the job can recover.
  absl::Status CheckRecoverable(const absl::Status& status) {
    if (!c10d::IsLossOfARank(status, group_.rank()) ||
        options_.max_failures_in_a_row <= 0) {
      return status;
    }
    if (is_sharded() && options_.checkpoint_folder.empty()) {
      return Annotate(status, "a sharded job with no checkpoints cannot heal");
    }
    // Processes that join and then fail must not wear the members out.
    const absl::Span<const int> parent_ranks = group_.parent_ranks();
    const auto has_just_joined = [&](int rank) {
      return rank < std::ssize(parent_ranks) && parent_ranks[rank] < 0;
    };
    if (std::ranges::all_of(c10d::RanksAtFault(status), has_just_joined) ||
        ++failures_in_a_row_ <= options_.max_failures_in_a_row) {
      return absl::OkStatus();
    }
    return Annotate(
        status,
        absl::StrFormat("gave up after %d failures with no step between",
                        failures_in_a_row_));
  }

  // Every rank of a new group enters this loop at its top, and so all issue the
  // same collectives whichever way they came.
  absl::Status TrainToTheEnd() {
    while (true) {
      if (IsCheckpointDue()) TANDEM_RETURN_IF_ERROR(Save());
      if (step_ >= loop_->steps) break;
      TANDEM_RETURN_IF_ERROR(loop_->compute_gradients());
      if (is_sharded()) {
        TANDEM_RETURN_IF_ERROR(ApplyStep());
        TANDEM_RETURN_IF_ERROR(Admit().status());
      } else {
        TANDEM_RETURN_IF_ERROR(CommitStep());
      }
    }
    if (loop_->finish) TANDEM_RETURN_IF_ERROR(loop_->finish());
    // No rank may leave before all have applied the last step.
    return group_.Barrier().Wait();
  }

  // Applies a replicated step in the two phases that the top of the file gives.
  absl::Status CommitStep() {
    is_prepared_ = true;
    TANDEM_ASSIGN_OR_RETURN(const bool has_grown, Grow());
    TANDEM_RETURN_IF_ERROR(ApplyStep());
    return has_grown ? StartOnGroup(absl::OkStatus()) : absl::OkStatus();
  }

  absl::Status ApplyStep() {
    is_prepared_ = false;
    offer_ = kOffersNothing;
    TANDEM_RETURN_IF_ERROR(optimizer_->Step());
    optimizer_->ClearGrads();
    SetStep(step_ + 1);
    failures_in_a_row_ = 0;
    if (loop_->after_step) loop_->after_step();
    return absl::OkStatus();
  }

  // Records that this rank has its state for `step`.
  void SetStep(int64_t step) {
    step_ = step;
    offer_ = !is_sharded() ? step
             : step == 0   ? kOffersInitialValues
                           : kOffersNothing;
  }

  // Admits the waiting processes and gives them the state, and returns whether
  // the group has changed.
  absl::StatusOr<bool> Admit() {
    TANDEM_ASSIGN_OR_RETURN(const bool has_grown, Grow());
    if (has_grown) TANDEM_RETURN_IF_ERROR(StartOnGroup(absl::OkStatus()));
    return has_grown;
  }

  // Calls Grow on `group_`, and returns whether that has replaced it. Sharded
  // state reaches a new group only through a checkpoint.
  absl::StatusOr<bool> Grow() {
    if (is_sharded() && !checkpoints_) return false;
    const auto save = [this] {
      return is_sharded() ? Save() : absl::OkStatus();
    };
    TANDEM_ASSIGN_OR_RETURN(std::optional<c10d::ProcessGroup> grown,
                            group_.Grow({.max_size = options_.max_size,
                                         .patience = options_.patience,
                                         .min_size = options_.min_size,
                                         .before_admitting = save}));
    if (!grown) return false;
    group_ = *std::move(grown);
    return true;
  }

  // Brings all ranks of `group_`, which is new, to the same state.
  absl::Status StartOnGroup(const absl::Status& cause) {
    checkpoints_.reset();
    // A process that differs fails alone, and the job goes on without it.
    TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> lines, Describe());
    TANDEM_RETURN_IF_ERROR(CheckSameAsRankZero(group_, lines));

    TANDEM_ASSIGN_OR_RETURN(std::vector<int64_t> offers,
                            GatherNumbers(group_, offer_));
    if (is_prepared_ && std::ranges::max(offers) > step_) {
      TANDEM_RETURN_IF_ERROR(ApplyStep());
    }
    is_prepared_ = false;
    TANDEM_ASSIGN_OR_RETURN(offers, GatherNumbers(group_, offer_));

    optimizer_.reset();
    local_optimizer_->ClearGrads();
    TANDEM_ASSIGN_OR_RETURN(
        optimizer_, DataParallelOptimizer::CreateWithoutBroadcast(
                        group_, local_optimizer_, options_.data_parallel));
    if (!options_.checkpoint_folder.empty()) {
      const bool has_started =
          std::ranges::count(offers, kOffersInitialValues) < group_.size();
      TANDEM_ASSIGN_OR_RETURN(
          checkpoints_,
          has_started
              ? CheckpointFolder::Reopen(group_, options_.checkpoint_folder)
              : CheckpointFolder::Open(group_, options_.checkpoint_folder));
    }
    TANDEM_RETURN_IF_ERROR(TakeBestState(offers));
    return loop_->after_new_group ? loop_->after_new_group(cause)
                                  : absl::OkStatus();
  }

  // Returns what must be the same on all ranks, as one phrase for each thing.
  absl::StatusOr<std::vector<std::string>> Describe() const {
    std::vector<std::string> lines = {
        absl::StrFormat("%d steps", loop_->steps),
        options_.checkpoint_folder.empty()
            ? "no checkpoints"
            : absl::StrFormat("a checkpoint every %d steps",
                              options_.checkpoint_every),
        absl::StrFormat("%s %s", is_sharded() ? "sharded" : "replicated",
                        OptimizerAccess(*local_optimizer_).name())};
    for (const Variable& parameter : local_optimizer_->parameters()) {
      lines.push_back("a parameter of " + parameter.value().Describe());
    }
    for (const auto& [name, buffer] : options_.buffers) {
      lines.push_back(
          absl::StrFormat("the buffer %s of %s", name, buffer.Describe()));
    }
    if (!is_sharded()) {
      TANDEM_ASSIGN_OR_RETURN(const auto state, local_optimizer_->state());
      lines.push_back(
          absl::StrFormat("%d tensors of optimizer state", state.size()));
    }
    return lines;
  }

  // Gives every rank the state of a live rank that has trained, or else of the
  // latest checkpoint, or else one rank's initial values.
  absl::Status TakeBestState(const std::vector<int64_t>& offers) {
    const int64_t best = std::ranges::max(offers);
    if (best < 0 && checkpoints_) {
      TANDEM_ASSIGN_OR_RETURN(const bool is_restored, Restore());
      if (is_restored) return absl::OkStatus();
    }
    if (best == kOffersNothing) {
      return DataLoss(
          "every rank that had the job's state is lost, and there is no "
          "checkpoint");
    }
    std::vector<int> sources;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (offers[rank] == best) sources.push_back(rank);
    }
    // The ranks' initial values may differ.
    if (best == kOffersInitialValues) sources.resize(1);
    return CopyState(sources, std::max<int64_t>(best, 0));
  }

  // Copies the state for `step` from the ranks in `sources` to the others.
  absl::Status CopyState(const std::vector<int>& sources, int64_t step) {
    const int root = sources[0];
    const bool is_source = std::ranges::binary_search(sources, group_.rank());
    // A save that failed may have succeeded on some ranks.
    TANDEM_ASSIGN_OR_RETURN(const auto saved_steps,
                            GatherNumbers(group_, saved_step_));
    saved_step_ = saved_steps[root];
    TANDEM_ASSIGN_OR_RETURN(
        const auto rates,
        GatherNumbers(group_,
                      std::bit_cast<int64_t>(optimizer_->learning_rate())));
    TANDEM_ASSIGN_OR_RETURN(
        const auto metadata,
        BroadcastMetadata(
            group_, group_.rank() == root ? SaveMetadata() : Metadata(), root));

    std::vector<Tensor> tensors;
    for (const Variable& parameter : local_optimizer_->parameters()) {
      tensors.push_back(parameter.value());
    }
    for (const auto& [name, buffer] : options_.buffers) {
      tensors.push_back(buffer);
    }
    // Before the first step, every rank's optimizer has the same state.
    if (step > 0) {
      TANDEM_ASSIGN_OR_RETURN(const auto state, local_optimizer_->state());
      tensors.insert(tensors.end(), state.begin(), state.end());
    }
    if (!is_source) offer_ = kOffersNothing;
    TANDEM_RETURN_IF_ERROR(CopyFromSources(group_, sources, tensors));
    if (!is_source) {
      optimizer_->set_learning_rate(std::bit_cast<double>(rates[root]));
    }
    if (!is_source && step > 0 && loop_->load_metadata) {
      TANDEM_RETURN_IF_ERROR(loop_->load_metadata({step, metadata}));
    }
    SetStep(step);
    return absl::OkStatus();
  }

  using Metadata = std::map<std::string, std::string>;

  Metadata SaveMetadata() const {
    return loop_->save_metadata ? loop_->save_metadata() : Metadata();
  }

  // Returns this rank's parts of a checkpoint.
  absl::StatusOr<std::vector<TensorPart>> Parts() const {
    TANDEM_ASSIGN_OR_RETURN(std::vector<TensorPart> parts, optimizer_->state());
    for (const auto& [name, buffer] : options_.buffers) {
      parts.push_back(TensorPart::Replicated("buffer/" + name, buffer));
    }
    return parts;
  }

  // Before the first step only a sharded job needs a checkpoint, to go back to.
  bool IsCheckpointDue() const {
    if (!checkpoints_) return false;
    if (step_ == 0) return is_sharded() && options_.max_failures_in_a_row > 0;
    return step_ % options_.checkpoint_every == 0 || step_ == loop_->steps;
  }

  // Saves a checkpoint, unless there is one of this step.
  absl::Status Save() {
    if (saved_step_ == step_) return absl::OkStatus();
    TANDEM_ASSIGN_OR_RETURN(const std::vector<TensorPart> parts, Parts());
    TANDEM_RETURN_IF_ERROR(checkpoints_->Save(parts, {step_, SaveMetadata()}));
    saved_step_ = step_;
    return absl::OkStatus();
  }

  // Restores the latest checkpoint, and returns whether there is one.
  absl::StatusOr<bool> Restore() {
    TANDEM_ASSIGN_OR_RETURN(const std::vector<TensorPart> parts, Parts());
    const int64_t earlier_offer = std::exchange(offer_, kOffersNothing);
    TANDEM_ASSIGN_OR_RETURN(const std::optional<CheckpointInfo> info,
                            checkpoints_->RestoreLatest(parts));
    if (!info) {
      offer_ = earlier_offer;
      return false;
    }
    if (info->step > loop_->steps) {
      return InvalidArgument("the checkpoint is of step %d, after the last, %d",
                             info->step, loop_->steps);
    }
    if (loop_->load_metadata) {
      TANDEM_RETURN_IF_ERROR(loop_->load_metadata(*info));
    }
    SetStep(info->step);
    saved_step_ = info->step;
    return true;
  }

  const ElasticOptions options_;
  // The user's optimizer, which outlives every group.
  const std::shared_ptr<Optimizer> local_optimizer_;
  const TrainingLoop* loop_ = nullptr;  // Null outside Run.
  bool has_run_ = false;

  c10d::ProcessGroup group_;
  // These two are on `group_` once StartOnGroup has succeeded. Until it has
  // settled the last step, `optimizer_` keeps the old group's gradients.
  std::unique_ptr<DataParallelOptimizer> optimizer_;
  std::optional<CheckpointFolder> checkpoints_;

  int64_t step_ = 0;
  int64_t offer_;  // See kOffersInitialValues.
  // Whether this rank has the averaged gradients of step number `step_`.
  bool is_prepared_ = false;
  int64_t saved_step_ = -1;  // Of the latest checkpoint.
  int failures_in_a_row_ = 0;
};

ElasticTrainer::ElasticTrainer(c10d::ProcessGroup group,
                               std::unique_ptr<Optimizer> optimizer,
                               ElasticOptions options)
    : impl_(std::make_unique<Impl>(std::move(group), std::move(optimizer),
                                   std::move(options))) {}

ElasticTrainer::~ElasticTrainer() = default;

absl::Status ElasticTrainer::Run(const TrainingLoop& loop) {
  return impl_->Run(loop);
}

absl::StatusOr<bool> ElasticTrainer::AwaitRanks(int size,
                                                absl::Duration timeout) {
  return impl_->AwaitRanks(size, timeout);
}

const c10d::ProcessGroup& ElasticTrainer::group() const {
  return impl_->group();
}

int64_t ElasticTrainer::step() const { return impl_->step(); }

DataParallelOptimizer& ElasticTrainer::optimizer() const {
  return impl_->optimizer();
}

}  // namespace tandem::autograd::ddp
