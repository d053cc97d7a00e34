// A job that heals. One rank of a data-parallel job kills itself part-way. The
// others go on without a restart or a checkpoint, the launcher starts a
// replacement, and that gets its state from a live rank.
//
//   tools/bazel run //examples/resilient_train
//
// ElasticTrainer does the regrouping and growing. What is left to the program
// is to derive each rank's data from the step and the current group, and to
// keep nothing else from one step to the next.
//
// Read examples/train first. docs/guides/healing.md is the guide, and shows how
// to run this program on several hosts, with a store that survives a restart.

#include <csignal>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "examples/train/fashion_mnist.h"
#include "examples/train/mlp.h"
#include "examples/train/recovery.h"
#include "examples/train/report.h"
#include "tandem/autograd/autograd.h"
#include "tandem/autograd/ddp/elastic_trainer.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

ABSL_FLAG(int, ranks, 3,
          "How many processes to start. Under a launcher, this is one of its "
          "ranks instead.");
ABSL_FLAG(int, replace, 1,
          "How many lost ranks to replace, unless a launcher decides that.");
ABSL_FLAG(int64_t, steps, 600, "How many batches to train on.");
ABSL_FLAG(int, kill_rank, 1, "The rank that is killed, or -1 for none.");
ABSL_FLAG(int64_t, kill_step, 200, "The step in which it is killed.");
ABSL_FLAG(bool, shard, false,
          "Divide the optimizer's state among the ranks. The job then needs "
          "--checkpoint to outlive a rank.");
ABSL_FLAG(std::string, checkpoint, "",
          "A folder for a checkpoint every 100 steps.");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(1),
          "How long a rank waits for another, or for the store.");
ABSL_FLAG(absl::Duration, final_wait, absl::Seconds(10),
          "How long a job that is short of ranks waits for their replacements "
          "before it ends.");
ABSL_FLAG(std::string, data, "/usr/share/datasets/fashion-mnist",
          "The folder of the four IDX files.");
ABSL_FLAG(
    std::string, backend, "",
    "shm, tcp, hybrid, ucx or gloo. By default TANDEM_BACKEND, or by where the "
    "ranks are.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace example {
namespace {

using tandem::autograd::Variable;
using tandem::autograd::ddp::ElasticTrainer;
using tandem::c10d::ProcessGroup;

constexpr int64_t kBatchSize = 64;      // For each rank of the full job.
constexpr double kLearningRate = 0.05;  // At first. It falls evenly to 0.

// Returns this rank's part of the loss of `step`. The step's batch is the same
// however many ranks share it, so losing a rank changes the result only by
// rounding.
absl::StatusOr<Variable> LossOf(const Mlp& model, const Examples& examples,
                                int64_t step, const ProcessGroup& group) {
  std::mt19937_64 random(step);
  std::vector<int64_t> indices(kBatchSize * group.initial_size());
  for (int64_t& index : indices) {
    index = static_cast<int64_t>(random() % examples.size());
  }
  const size_t begin = indices.size() * group.rank() / group.size();
  const size_t end = indices.size() * (group.rank() + 1) / group.size();
  TANDEM_ASSIGN_OR_RETURN(
      const Batch batch,
      examples.Gather(absl::MakeSpan(indices).subspan(begin, end - begin), {}));
  // The ranks' gradients are averaged, and their shares may differ in size.
  const double weight = static_cast<double>((end - begin) * group.size()) /
                        static_cast<double>(indices.size());
  return CrossEntropy(model(batch.images), batch.labels) * weight;
}

// Returns the fraction of `examples` that the model classifies correctly.
absl::StatusOr<double> Accuracy(const Mlp& model, const Examples& examples) {
  TANDEM_ASSIGN_OR_RETURN(const Batch batch, examples.All());
  const Variable logits = model(batch.images);
  TANDEM_RETURN_IF_ERROR(logits.status());
  return static_cast<double>(batch.CountCorrect(logits.value())) /
         examples.size();
}

// Returns whether this process is to kill itself at --kill_step.
absl::StatusOr<bool> IsVictim(const ProcessGroup& group) {
  const int victim = absl::GetFlag(FLAGS_kill_rank);
  const int64_t step = absl::GetFlag(FLAGS_kill_step);
  if (victim != -1 && (victim < 0 || victim >= group.initial_size() ||
                       step < 0 || step >= absl::GetFlag(FLAGS_steps))) {
    return tandem::InvalidArgument(
        "rank %d has no step %d to be killed in; --kill_rank=-1 kills none",
        victim, step);
  }
  return group.epoch() == 0 && group.rank() == victim;
}

// Runs one rank, which is in the job's first group or has joined a later one.
// Rank 0 of the last group prints the result and writes the report.
absl::Status RunRank(ProcessGroup group, const FashionMnist& data) {
  TANDEM_ASSIGN_OR_RETURN(const bool is_victim, IsVictim(group));
  tandem::autograd::LimitMatMulThreads(1);
  std::mt19937_64 random(0);
  TANDEM_ASSIGN_OR_RETURN(
      const Mlp model, Mlp::Create({kPixels, 256, 128, kClasses}, random, {}));
  const int full_size = group.initial_size();
  ElasticTrainer trainer(
      std::move(group),
      std::make_unique<tandem::autograd::Sgd>(
          model.parameters, tandem::autograd::SgdOptions{.momentum = 0.9}),
      {.data_parallel = {.shard = absl::GetFlag(FLAGS_shard)},
       .checkpoint_folder = absl::GetFlag(FLAGS_checkpoint),
       .max_size = full_size,
       .patience = absl::GetFlag(FLAGS_timeout) / 2});

  const int64_t steps = absl::GetFlag(FLAGS_steps);
  const auto compute_gradients = [&] {
    if (is_victim && trainer.step() == absl::GetFlag(FLAGS_kill_step)) {
      std::raise(SIGKILL);
    }
    trainer.optimizer().set_learning_rate(
        kLearningRate * static_cast<double>(steps - trainer.step()) /
        static_cast<double>(steps));
    TANDEM_ASSIGN_OR_RETURN(
        const Variable loss,
        LossOf(model, data.train, trainer.step(), trainer.group()));
    // Backward averages the gradients, so this is where a lost rank shows.
    return Backward(loss);
  };
  Report report;
  Recovery& recovery = report.recovery.emplace();
  const auto finish = [&] {
    // The whole job may take less time than a replacement needs to start.
    if (tandem::c10d::LauncherReplacesRanks()) {
      TANDEM_RETURN_IF_ERROR(
          trainer.AwaitRanks(full_size, absl::GetFlag(FLAGS_final_wait))
              .status());
    }
    TANDEM_RETURN_IF_ERROR(recovery.Finish(trainer.group()));
    return report.Inspect(trainer.group(), model.parameters);
  };
  TANDEM_RETURN_IF_ERROR(trainer.Run(
      {.steps = steps,
       .compute_gradients = compute_gradients,
       .after_step = [&] { recovery.OnStep(); },
       .after_new_group =
           [&](const absl::Status& cause) {
             recovery.OnNewGroup(trainer.group(), trainer.step(), cause);
             return absl::OkStatus();
           },
       .finish = finish}));

  if (!report.replicas_identical) {
    return tandem::DataLoss("the ranks' models have drifted apart");
  }
  if (trainer.group().rank() != 0) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(report.test_accuracy, Accuracy(model, data.test));
  absl::PrintF(
      "a group of %d finished step %d with identical replicas; test accuracy "
      "%.2f%%\n",
      trainer.group().size(), steps, 100 * report.test_accuracy);
  return report.Write(absl::GetFlag(FLAGS_report));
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
  // Load before joining, since the members wait for a process once it is in.
  TANDEM_ASSIGN_OR_RETURN(const FashionMnist data,
                          FashionMnist::Load(absl::GetFlag(FLAGS_data)));
  if (!tandem::c10d::StartedByLauncher()) {
    // The launcher hosts the store, which thus outlives any rank. With
    // `keep_going`, the job shrinks once the replacements have run out.
    const int ranks = absl::GetFlag(FLAGS_ranks);
    return tandem::c10d::Launch({.command = line.command,
                                 .ranks = ranks,
                                 .prefix_output = false,
                                 .keep_going = true,
                                 .max_killed = ranks - 1,
                                 .replace = absl::GetFlag(FLAGS_replace)});
  }
  // In a replacement, this waits until the running job admits the process.
  TANDEM_ASSIGN_OR_RETURN(
      ProcessGroup group,
      tandem::c10d::InitProcessGroup(
          {.timeout = absl::GetFlag(FLAGS_timeout), .backend = backend}));
  return RunRank(std::move(group), data);
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage = "Trains on Fashion-MNIST, and replaces a rank that is killed."},
      example::Main);
}
