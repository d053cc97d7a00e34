// Fine-tunes a Hugging Face GPT-2 model on CPUs, with data parallelism.
//
//   examples/gpt2/finetune --text=book.txt --output=tuned
//
// That script downloads a model, turns the text into tokens, and runs this
// program. model.cc has the model, and this file has the loop. The program
// starts its own ranks, unless a launcher has started it as one.
//
// docs/guides/gpt2.md is the guide.

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "examples/train/report.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/ddp/elastic_trainer.h"
#include "tandem/c10d/c10d.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"
#include "tandem/examples/gpt2/model.h"
#include "tandem/examples/gpt2/model_folder.h"
#include "tandem/examples/gpt2/progress.h"
#include "tandem/examples/gpt2/sample.h"
#include "tandem/examples/gpt2/settings.h"
#include "tandem/examples/gpt2/tokens.h"

namespace example {
namespace {

namespace autograd = tandem::autograd;
using autograd::ddp::ElasticTrainer;
using tandem::Tensor;
using tandem::allocator::CachingAllocator;
using tandem::c10d::ProcessGroup;

// The files that a job reads, checked against its settings.
struct Inputs {
  // With `writes_results`, it also checks that the results can be written.
  static absl::StatusOr<Inputs> Open(const Settings& settings, int64_t ranks,
                                     bool writes_results) {
    TANDEM_ASSIGN_OR_RETURN(ModelFolder folder,
                            ModelFolder::Open(settings.model));
    TANDEM_ASSIGN_OR_RETURN(
        TokenFile tokens,
        TokenFile::Open(settings.tokens, folder.config().vocabulary));
    TANDEM_ASSIGN_OR_RETURN(
        const int64_t steps,
        settings.CountSteps(folder.config(), tokens, ranks));
    if (writes_results && !settings.output.empty()) {
      TANDEM_RETURN_IF_ERROR(folder.CheckOutput(settings.output));
    }
    if (writes_results) {
      TANDEM_RETURN_IF_ERROR(Report::CheckWritable(settings.report));
    }
    return Inputs{std::move(folder), std::move(tokens), steps};
  }

  ModelFolder folder;
  TokenFile tokens;
  int64_t steps;
};

// What one rank loads before it trains.
struct Loaded {
  static absl::StatusOr<Loaded> For(const ProcessGroup& group,
                                    const Settings& settings) {
    TANDEM_ASSIGN_OR_RETURN(
        Inputs inputs,
        Inputs::Open(settings, group.initial_size(), group.rank() == 0));
    // Results come from the allocator of their operands, so the whole step uses
    // this one.
    TANDEM_ASSIGN_OR_RETURN(const auto allocator,
                            CachingAllocator::Create(tandem::Device::Cpu()));
    TANDEM_ASSIGN_OR_RETURN(Gpt2 model, inputs.folder.Load(allocator));
    return Loaded{std::move(inputs), allocator, std::move(model)};
  }

  Inputs inputs;
  CachingAllocator allocator;
  Gpt2 model;
};

// Computes the averaged gradients of the trainer's next step, and returns its
// mean loss over the ranks.
absl::StatusOr<double> ComputeGradients(const ElasticTrainer& trainer,
                                        const Settings& settings,
                                        const Gpt2& model, TokenFile& tokens) {
  const ProcessGroup& group = trainer.group();
  const int64_t batch_index = trainer.step() * group.size() + group.rank();
  TANDEM_ASSIGN_OR_RETURN(
      const Tensor sequences,
      tokens.ReadSequences(batch_index * settings.batch, settings.batch,
                           settings.context));
  // Each batch has random numbers of its own, which a resumed job thus repeats.
  const autograd::Variable loss = model.Loss(
      sequences,
      {settings.dropout, autograd::nn::Generator(settings.seed, batch_index)});
  TANDEM_RETURN_IF_ERROR(Backward(loss));  // Also averages the gradients.

  double mean = *loss.value().data<float>();
  TANDEM_RETURN_IF_ERROR(
      group
          .AllReduce(Tensor::Borrow(absl::MakeSpan(&mean, 1)),
                     tandem::ReduceOp::kAverage)
          .Wait());
  if (!std::isfinite(mean)) {
    return absl::OutOfRangeError(absl::StrFormat(
        "the loss of step %d is not finite; start again with a lower "
        "--learning_rate, and without any checkpoint of this run",
        trainer.step() + 1));
  }
  if (settings.clip > 0) {
    TANDEM_RETURN_IF_ERROR(
        trainer.optimizer().ClipGradientNorm(settings.clip).status());
  }
  return mean;
}

// Returns the trainer for the model. The job heals only if something replaces
// its lost ranks, since it never trains with fewer.
std::unique_ptr<ElasticTrainer> NewTrainer(ProcessGroup group,
                                           const Settings& settings,
                                           const Loaded& loaded) {
  // Buckets in the group's memory would make a step 1% faster, and a rank's
  // resident size 10% larger.
  autograd::ddp::ElasticOptions options = {
      .data_parallel = {.shard = settings.shard,
                        .reducer = {.allocator = loaded.allocator}},
      .checkpoint_folder = settings.checkpoint,
      .checkpoint_every = settings.checkpoint_every,
      .max_size = group.initial_size(),
      .patience = settings.timeout};
  if (!tandem::c10d::LauncherReplacesRanks()) options.max_failures_in_a_row = 0;
  return std::make_unique<ElasticTrainer>(
      std::move(group),
      std::make_unique<autograd::AdamW>(
          loaded.model.parameters().variables(),
          autograd::AdamWOptions{.learning_rate = settings.learning_rate,
                                 .weight_decay = settings.weight_decay}),
      std::move(options));
}

// Trains up to the last step, from the latest checkpoint if there is one, and
// fills in `report`.
absl::StatusOr<Progress> Train(ElasticTrainer& trainer,
                               const Settings& settings, Loaded& loaded,
                               Report& report) {
  const int full_size = trainer.group().initial_size();
  const int64_t steps = loaded.inputs.steps;
  Progress progress = {.tokens_checksum = loaded.inputs.tokens.checksum(),
                       .tokens_per_step = int64_t{full_size} * settings.batch *
                                          settings.context};
  Recovery& recovery = report.recovery.emplace();
  const auto is_rank_zero = [&] { return trainer.group().rank() == 0; };
  const auto backing_calls = [&] {
    return loaded.allocator.stats().backing_calls +
           trainer.group().memory_stats().backing_calls;
  };
  // Of the step that is under way.
  tandem::Stopwatch stopwatch;
  size_t calls_before = 0;
  double loss = 0;

  autograd::ddp::TrainingLoop loop = {.steps = steps};
  loop.compute_gradients = [&]() -> absl::Status {
    // A step needs every rank, so that a job reads the same text in the same
    // order, and ends with the same bits, whatever it loses on the way.
    TANDEM_ASSIGN_OR_RETURN(const bool is_full,
                            trainer.AwaitRanks(full_size, settings.timeout));
    if (!is_full) {
      return tandem::DeadlineExceeded(
          "no process replaced a lost rank within %s",
          absl::FormatDuration(settings.timeout));
    }
    stopwatch = {};
    calls_before = backing_calls();
    TANDEM_ASSIGN_OR_RETURN(loss,
                            ComputeGradients(trainer, settings, loaded.model,
                                             loaded.inputs.tokens));
    return absl::OkStatus();
  };
  loop.after_step = [&] {
    progress.losses.push_back(loss);
    progress.step_seconds.push_back(absl::ToDoubleSeconds(stopwatch.Elapsed()));
    // A new group counts its own calls from 0.
    progress.backing_calls.push_back(backing_calls() -
                                     std::min(calls_before, backing_calls()));
    recovery.OnStep();
    if (is_rank_zero()) progress.Print(steps);
  };
  loop.after_new_group = [&](const absl::Status& cause) {
    tandem::kernels::LimitThreads(trainer.group().cores_per_rank());
    if (trainer.group().epoch() > 0) {
      recovery.OnNewGroup(trainer.group(), trainer.step(), cause);
    } else if (trainer.step() == steps && is_rank_zero()) {
      absl::PrintF("no steps are left; raise --steps or --epochs for more\n");
    }
    return absl::OkStatus();
  };
  loop.finish = [&] {
    TANDEM_RETURN_IF_ERROR(recovery.Finish(trainer.group()));
    return report.Inspect(trainer.group(),
                          loaded.model.parameters().variables());
  };
  loop.save_metadata = [&] { return progress.ToMetadata(); };
  loop.load_metadata = [&](const autograd::ddp::CheckpointInfo& info) {
    return progress.Resume(info, is_rank_zero());
  };
  TANDEM_RETURN_IF_ERROR(trainer.Run(loop));
  return progress;
}

// Prints what the model writes after the first few words of the training text.
absl::Status PrintSample(const Settings& settings, const Gpt2& model,
                         Inputs& inputs) {
  TANDEM_ASSIGN_OR_RETURN(const auto vocabulary,
                          inputs.folder.ReadVocabulary());
  TANDEM_ASSIGN_OR_RETURN(
      const auto start,
      inputs.tokens.Read(0, std::min<int64_t>(inputs.tokens.size(), 1024)));
  TANDEM_ASSIGN_OR_RETURN(const auto tokens,
                          Generate(model, ChoosePrompt(vocabulary, start),
                                   settings.sample, settings.seed));
  absl::PrintF("sample:\n%s\n", Decode(vocabulary, tokens));
  return absl::OkStatus();
}

// Runs one rank, which is in the job's first group or has joined a later one.
// Only rank 0 of the last group writes the results, once that group is closed.
absl::Status RunRank(ProcessGroup group, const Settings& settings) {
  absl::StatusOr<Loaded> loaded =
      tandem::CatchExceptions([&] { return Loaded::For(group, settings); });
  if (!loaded.ok()) {
    group.Abort(tandem::MessageOf(loaded.status()));  // Tells the peers why.
    return loaded.status();
  }
  auto trainer = NewTrainer(std::move(group), settings, *loaded);
  Report report;
  TANDEM_ASSIGN_OR_RETURN(const Progress progress,
                          Train(*trainer, settings, *loaded, report));
  const bool writes_results = trainer->group().rank() == 0;
  trainer.reset();  // Closes the group, and frees the optimizer's state.
  if (!writes_results) return absl::OkStatus();

  if (!settings.output.empty()) {
    TANDEM_RETURN_IF_ERROR(
        loaded->inputs.folder.SaveAs(loaded->model, settings.output));
    absl::PrintF("saved the model in %s\n", settings.output);
  }
  TANDEM_RETURN_IF_ERROR(
      Report::WriteText(settings.report, progress.ToJson(report)));
  if (!report.replicas_identical) {
    return tandem::DataLoss("the ranks' models have drifted apart");
  }
  return settings.sample > 0
             ? PrintSample(settings, loaded->model, loaded->inputs)
             : absl::OkStatus();
}

// Runs first in the process that the user started, and then in each rank.
absl::Status Main(const tandem::CommandLine& line) {
  TANDEM_ASSIGN_OR_RETURN(const Settings settings, Settings::FromFlags());
  TANDEM_ASSIGN_OR_RETURN(const auto backend,
                          tandem::c10d::BackendByName(settings.backend));
  if (!tandem::c10d::StartedByLauncher()) {
    // A problem with the files is reported here once, and not by every rank.
    TANDEM_RETURN_IF_ERROR(
        Inputs::Open(settings, settings.ranks, /*writes_results=*/true)
            .status());
    return tandem::c10d::Launch({.command = line.command,
                                 .ranks = settings.ranks,
                                 .prefix_output = false,
                                 .replace = settings.replace});
  }
  // In a replacement, this waits until the running job admits the process.
  TANDEM_ASSIGN_OR_RETURN(ProcessGroup group, tandem::c10d::InitProcessGroup(
                                                  {.timeout = settings.timeout,
                                                   .backend = backend}));
  return RunRank(std::move(group), settings);
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv, {.usage = "Fine-tunes a GPT-2 model on several ranks."},
      example::Main);
}
