// How to keep training when a rank dies, without a restart or a checkpoint. One
// rank of a data-parallel job kills itself part-way, and the others finish.
//
//   tools/bazel run //examples/resilient_train
//
// Each survivor goes through these steps, in the loop in RunRank:
//   1. Its next collective fails with an error that names the lost rank.
//   2. It calls Regroup, which returns a new group of the survivors.
//   3. The survivors agree on the last step that any of them completed.
//   4. They go on training from that step.
//
// The outputs of a failed collective are unspecified, so the code never lets a
// collective write to its only good copy of the parameters.
//
// Read examples/train first. docs/guides/failures.md is the guide.

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "examples/train/fashion_mnist.h"
#include "examples/train/mlp.h"
#include "examples/train/report.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/ddp/data_parallel.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

ABSL_FLAG(int, ranks, 3,
          "How many processes to start. Under a launcher, this is one of its "
          "ranks instead.");
ABSL_FLAG(int64_t, steps, 600, "How many batches each rank trains on.");
ABSL_FLAG(int, kill_rank, 1, "The rank that is killed, or -1 for none.");
ABSL_FLAG(int64_t, kill_step, 200, "The step in which it is killed.");
ABSL_FLAG(std::string, data, "/usr/share/datasets/fashion-mnist",
          "The folder of the four IDX files.");
ABSL_FLAG(
    std::string, backend, "",
    "shm, tcp, hybrid, ucx or gloo. By default TANDEM_BACKEND, or by where the "
    "ranks are.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace example {
namespace {

using tandem::Tensor;
using tandem::autograd::Variable;
using tandem::c10d::ProcessGroup;

constexpr int64_t kBatchSize = 64;  // On each rank.

// One rank's training state, which outlives any group.
struct Trainer {
  const FashionMnist& data;
  Mlp model;
  // Whether this rank kills itself at --kill_step.
  bool is_victim;
  int64_t steps_done = 0;
};

// Gives every rank the parameters and step count of the rank that is furthest
// ahead. A collective may succeed on some ranks and fail on others, so one rank
// may have done a step more. That step used every rank's gradient, so its
// result is valid for all.
absl::Status AgreeOnTheLastStep(const ProcessGroup& group, Trainer& trainer) {
  std::vector<int64_t> steps(group.size());
  TANDEM_RETURN_IF_ERROR(
      group
          .AllGather(Tensor::Borrow(absl::MakeSpan(&trainer.steps_done, 1)),
                     Tensor::Borrow(absl::MakeSpan(steps)))
          .Wait());
  const auto furthest = std::ranges::max_element(steps);
  // Broadcast into copies, since another failure would leave them unspecified.
  std::vector<Tensor> copies;
  for (const Variable& parameter : trainer.model.parameters) {
    TANDEM_ASSIGN_OR_RETURN(copies.emplace_back(), parameter.value().Clone());
    TANDEM_RETURN_IF_ERROR(
        group
            .Broadcast(copies.back(),
                       static_cast<int>(furthest - steps.begin()))
            .Wait());
  }
  trainer.model.parameters.clear();
  for (const Tensor& copy : copies) {
    trainer.model.parameters.push_back(Variable::Parameter(copy));
  }
  trainer.steps_done = *furthest;
  return absl::OkStatus();
}

// Trains from trainer.steps_done until the last step, or until the group fails.
// The parameters change only after a whole step's gradients have been averaged,
// so a failure leaves them valid.
absl::Status TrainOn(const ProcessGroup& group, Trainer& trainer) {
  // DataParallel::Create broadcasts the parameters in place, and a failure
  // could spoil them. So give it copies, and adopt those once it has succeeded.
  Mlp model;
  for (const Variable& parameter : trainer.model.parameters) {
    TANDEM_ASSIGN_OR_RETURN(const Tensor copy, parameter.value().Clone());
    model.parameters.push_back(Variable::Parameter(copy));
  }
  TANDEM_ASSIGN_OR_RETURN(
      const auto parallel,
      tandem::autograd::ddp::DataParallel::Create(group, model.parameters));
  trainer.model = model;

  tandem::autograd::Sgd sgd(model.parameters, {.learning_rate = 0.1});
  for (int64_t& step = trainer.steps_done; step < absl::GetFlag(FLAGS_steps);
       ++step) {
    // Derive the batch from the step and the rank, so that no data loader's
    // state has to be recovered.
    std::mt19937_64 random(step * group.size() + group.rank());
    std::vector<int64_t> indices(kBatchSize);
    for (int64_t& index : indices) {
      index = static_cast<int64_t>(random() % trainer.data.train.size());
    }
    TANDEM_ASSIGN_OR_RETURN(const Batch batch,
                            trainer.data.train.Gather(indices, {}));
    const Variable loss = CrossEntropy(model(batch.images), batch.labels);
    if (trainer.is_victim && step == absl::GetFlag(FLAGS_kill_step)) {
      std::raise(SIGKILL);
    }
    // Backward averages the gradients, so this is where a lost rank shows.
    TANDEM_RETURN_IF_ERROR(Backward(loss));
    TANDEM_RETURN_IF_ERROR(sgd.Step());
    sgd.ClearGrads();
  }
  return absl::OkStatus();
}

// Returns the fraction of `examples` that the model classifies correctly.
absl::StatusOr<double> Accuracy(const Mlp& model, const Examples& examples) {
  TANDEM_ASSIGN_OR_RETURN(const Batch batch, examples.All());
  const Variable logits = model(batch.images);
  TANDEM_RETURN_IF_ERROR(logits.status());
  return static_cast<double>(batch.CountCorrect(logits.value())) /
         examples.size();
}

// Makes one attempt to finish the training on `group`: synchronises the ranks,
// trains, and fills in `report`. Returns the group's error if it fails.
absl::Status Resume(const ProcessGroup& group, Trainer& trainer,
                    Report& report) {
  TANDEM_RETURN_IF_ERROR(AgreeOnTheLastStep(group, trainer));
  if (group.rank() == 0) {
    absl::PrintF("a group of %d trains from step %d\n", group.size(),
                 trainer.steps_done);
    std::fflush(stdout);
  }
  TANDEM_RETURN_IF_ERROR(TrainOn(group, trainer));
  return report.Inspect(group, trainer.model.parameters);
}

// Runs one rank: trains, and regroups whenever a peer is lost. Rank 0 of the
// last group prints the result and writes the report.
absl::Status RunRank(ProcessGroup group, const FashionMnist& data) {
  const int victim = absl::GetFlag(FLAGS_kill_rank);
  const int64_t step = absl::GetFlag(FLAGS_kill_step);
  if (victim != -1 && (victim < 0 || victim >= group.size() || step < 0 ||
                       step >= absl::GetFlag(FLAGS_steps))) {
    return tandem::InvalidArgument(
        "rank %d has no step %d to be killed in; --kill_rank=-1 kills none",
        victim, step);
  }
  tandem::autograd::LimitMatMulThreads(1);
  std::mt19937_64 random(0);
  TANDEM_ASSIGN_OR_RETURN(
      const Mlp model, Mlp::Create({kPixels, 256, 128, kClasses}, random, {}));
  Trainer trainer = {data, model,
                     /*is_victim=*/group.rank() == victim};
  Report report;
  for (absl::Status status; !(status = Resume(group, trainer, report)).ok();) {
    // Recover only if a rank died or stopped answering. Any other error would
    // just happen again, so tell the peers and give up.
    const bool lost_a_rank =
        absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    if (!lost_a_rank || tandem::c10d::RanksAtFault(status).empty()) {
      group.Abort(tandem::MessageOf(status));
      return status;
    }
    const absl::StatusOr<ProcessGroup> survivors = group.Regroup();
    // Aborted means that this rank came too late, and was left out.
    if (absl::IsAborted(survivors.status())) {
      absl::PrintF("%s\n", survivors.status().message());
      return absl::OkStatus();  // The job goes on without this rank.
    }
    TANDEM_ASSIGN_OR_RETURN(group, survivors);
    // The new group renumbers the survivors from 0.
    if (group.rank() == 0) {
      absl::PrintF("regrouped after this: %s\n", status.message());
    }
  }
  if (!report.replicas_identical) {
    return tandem::DataLoss("the ranks' models have drifted apart");
  }
  if (group.rank() == 0) {
    TANDEM_ASSIGN_OR_RETURN(report.test_accuracy,
                            Accuracy(trainer.model, data.test));
    absl::PrintF(
        "a group of %d finished step %d with identical replicas; test accuracy "
        "%.2f%%\n",
        group.size(), trainer.steps_done, 100 * report.test_accuracy);
    TANDEM_RETURN_IF_ERROR(report.Write(absl::GetFlag(FLAGS_report)));
  }
  return group.Close();
}

// Runs first in the process that the user started, which checks the flags and
// launches --ranks copies of this program, and then in each copy, as a rank.
absl::Status Main(const tandem::CommandLine& line) {
  if (absl::GetFlag(FLAGS_steps) < 1) {
    return tandem::InvalidArgument("--steps must be at least 1, not %d",
                                   absl::GetFlag(FLAGS_steps));
  }
  TANDEM_RETURN_IF_ERROR(
      tandem::c10d::StartedByLauncher()
          ? absl::OkStatus()
          : Report::CheckWritable(absl::GetFlag(FLAGS_report)));
  TANDEM_ASSIGN_OR_RETURN(
      const auto backend,
      tandem::c10d::BackendByName(absl::GetFlag(FLAGS_backend)));
  TANDEM_ASSIGN_OR_RETURN(const FashionMnist data,
                          FashionMnist::Load(absl::GetFlag(FLAGS_data)));
  if (!tandem::c10d::StartedByLauncher()) {
    // Regroup needs a live store. The launcher hosts it, so it outlives any
    // rank. `keep_going` keeps the launcher from stopping the survivors.
    const int ranks = absl::GetFlag(FLAGS_ranks);
    return tandem::c10d::Launch({.command = line.command,
                                 .ranks = ranks,
                                 .prefix_output = false,
                                 .keep_going = true,
                                 .max_killed = ranks - 1});
  }
  TANDEM_ASSIGN_OR_RETURN(ProcessGroup group, tandem::c10d::InitProcessGroup(
                                                  {.timeout = absl::Minutes(1),
                                                   .backend = backend}));
  return RunRank(std::move(group), data);
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage = "Trains on Fashion-MNIST, and goes on when a rank is killed."},
      example::Main);
}
