// The rank of chaos.py. It trains a CheckedTask until the file FOLDER/stop
// exists and the job is at full size, and appends what it sees to
// FOLDER/events:
//
//   group PID EPOCH RANK SIZE STEP  it has started on a group
//   step PID EPOCH STEP             its group has averaged that step's
//   gradients wrong PID MESSAGE               its weights are wrong done PID
//   EPOCH SIZE             it has finished

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/time/clock.h"
#include "tandem/autograd/ddp/elastic_trainer.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"
#include "tandem/tests/healing/checked_task.h"

ABSL_FLAG(std::string, folder, "", "The run's folder.");
ABSL_FLAG(bool, shard, false, "Whether to shard, with checkpoints.");

namespace tandem::test {
namespace {

absl::Status RunWorker(const CommandLine& /*line*/) {
  const std::filesystem::path folder = absl::GetFlag(FLAGS_folder);
  std::ofstream events(folder / "events", std::ios::app);
  const auto record = [&](const char* kind, const std::string& fields) {
    events << absl::StrFormat("%s %d %s\n", kind, getpid(), fields)
           << std::flush;
  };
  TANDEM_ASSIGN_OR_RETURN(
      c10d::ProcessGroup first,
      c10d::InitProcessGroup({.timeout = absl::Seconds(1),
                              .creation_timeout = absl::Seconds(30)}));
  const int full_size = first.initial_size();
  const bool shard = absl::GetFlag(FLAGS_shard);
  CheckedTask task(/*initial=*/first.rank());
  autograd::ddp::ElasticTrainer trainer(
      std::move(first), task.NewOptimizer(),
      {.data_parallel = {.shard = shard},
       .checkpoint_folder = shard ? folder / "checkpoints" : "",
       .checkpoint_every = 5,
       .max_size = full_size,
       .patience = absl::Seconds(8)});
  const auto check = [&] {
    const absl::Status status = task.Check(trainer.step());
    if (!status.ok()) record("wrong", status.ToString());
  };

  autograd::ddp::TrainingLoop loop = {.steps = INT32_MAX, .after_step = check};
  loop.compute_gradients = [&] {
    const c10d::ProcessGroup& group = trainer.group();
    // This stands for computing. Some steps have none, so that more faults fall
    // in a collective.
    if (trainer.step() % 4 == 0) absl::SleepFor(absl::Milliseconds(15));
    TANDEM_RETURN_IF_ERROR(task.ComputeGradients(trainer.step(), group));
    if (group.rank() == 0) {
      record("step", absl::StrFormat("%d %d", group.epoch(), trainer.step()));
    }
    bool stops = group.size() == full_size && exists(folder / "stop");
    TANDEM_RETURN_IF_ERROR(
        group
            .AllReduce(Tensor::Borrow(absl::MakeSpan(&stops, 1)),
                       ReduceOp::kBitAnd)
            .Wait());
    if (stops) loop.steps = trainer.step() + 1;
    return absl::OkStatus();
  };
  loop.after_new_group = [&](const absl::Status& /*cause*/) {
    const c10d::ProcessGroup& group = trainer.group();
    check();
    record("group", absl::StrFormat("%d %d %d %d", group.epoch(), group.rank(),
                                    group.size(), trainer.step()));
    return absl::OkStatus();
  };
  TANDEM_RETURN_IF_ERROR(trainer.Run(loop));
  record("done", absl::StrFormat("%d %d", trainer.group().epoch(),
                                 trainer.group().size()));
  return absl::OkStatus();
}

}  // namespace
}  // namespace tandem::test

int main(int argc, char** argv) {
  return tandem::RunProgram(argc, argv, {.usage = "The rank of chaos.py."},
                            tandem::test::RunWorker);
}
