// Training that outlives a rank. One rank is killed part-way. The others
// regroup, agree on the last step that any of them completed, and go on from
// there.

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
ABSL_FLAG(std::string, backend, "",
          "shm, gloo or hybrid. By default TANDEM_BACKEND, or by where the "
          "ranks are.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace example {
namespace {

using tandem::Tensor;
using tandem::autograd::Variable;
using tandem::c10d::ProcessGroup;

constexpr int64_t kBatchSize = 64;  // On each rank.

struct Trainer {
  const FashionMnist& data;
  Mlp model;
  bool doomed;
  int64_t steps_done = 0;
};

// A collective may succeed on some ranks only, so one may be a step ahead. That
// step had every rank's gradient, so all take over its result.
absl::Status AgreeOnTheLastStep(const ProcessGroup& group, Trainer& trainer) {
  std::vector<int64_t> steps(group.size());
  TANDEM_RETURN_IF_ERROR(
      group
          .AllGather(Tensor::Borrow(absl::MakeSpan(&trainer.steps_done, 1)),
                     Tensor::Borrow(absl::MakeSpan(steps)))
          .Wait());
  const auto furthest = std::ranges::max_element(steps);
  // Into copies, since another failure would leave them unspecified.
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

// Trains until the end or until the group fails. Parameters change only after a
// whole step's gradients have been averaged.
absl::Status TrainOn(const ProcessGroup& group, Trainer& trainer) {
  // DataParallel broadcasts in place, which a failure could spoil. So it gets
  // replicas of its own, and the trainer takes them once it has been made.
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
    std::mt19937_64 random(step * group.size() + group.rank());
    std::vector<int64_t> indices(kBatchSize);
    for (int64_t& index : indices) {
      index = static_cast<int64_t>(random() % trainer.data.train.size());
    }
    TANDEM_ASSIGN_OR_RETURN(const Batch batch,
                            trainer.data.train.Gather(indices, {}));
    const Variable loss = CrossEntropy(model(batch.images), batch.labels);
    if (trainer.doomed && step == absl::GetFlag(FLAGS_kill_step)) {
      std::raise(SIGKILL);
    }
    TANDEM_RETURN_IF_ERROR(Backward(loss));
    TANDEM_RETURN_IF_ERROR(sgd.Step());
    sgd.ClearGrads();
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Accuracy(const Mlp& model, const Examples& examples) {
  TANDEM_ASSIGN_OR_RETURN(const Batch batch, examples.All());
  const Variable logits = model(batch.images);
  TANDEM_RETURN_IF_ERROR(logits.status());
  return static_cast<double>(batch.CountCorrect(logits.value())) /
         examples.size();
}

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

absl::Status RunRank(ProcessGroup group, const FashionMnist& data) {
  const int doomed = absl::GetFlag(FLAGS_kill_rank);
  const int64_t step = absl::GetFlag(FLAGS_kill_step);
  if (doomed != -1 && (doomed < 0 || doomed >= group.size() || step < 0 ||
                       step >= absl::GetFlag(FLAGS_steps))) {
    return tandem::InvalidArgument(
        "rank %d has no step %d to be killed in; --kill_rank=-1 kills none",
        doomed, step);
  }
  tandem::autograd::LimitMatMulThreads(1);
  std::mt19937_64 random(0);
  TANDEM_ASSIGN_OR_RETURN(
      const Mlp model, Mlp::Create({kPixels, 256, 128, kClasses}, random, {}));
  Trainer trainer = {data, model,
                     /*doomed=*/group.rank() == doomed};
  Report report;
  for (absl::Status status; !(status = Resume(group, trainer, report)).ok();) {
    // Any other error would only come again.
    const bool lost_a_rank =
        absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    if (!lost_a_rank || tandem::c10d::RanksAtFault(status).empty()) {
      group.Abort(tandem::MessageOf(status));
      return status;
    }
    const absl::StatusOr<ProcessGroup> survivors = group.Regroup();
    if (absl::IsAborted(survivors.status())) {
      absl::PrintF("%s\n", survivors.status().message());
      return absl::OkStatus();  // The job goes on without this rank.
    }
    TANDEM_ASSIGN_OR_RETURN(group, survivors);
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
    // The launcher hosts the store, which thus outlives any rank.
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
