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
#include <optional>

#include "examples/train/report.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/autograd/ddp/checkpoint_folder.h"
#include "tandem/autograd/ddp/optimizer.h"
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
using autograd::ddp::CheckpointFolder;
using autograd::ddp::DataParallelOptimizer;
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

// Makes step number `step`, and returns its mean loss over the ranks.
absl::StatusOr<double> TrainStep(const ProcessGroup& group,
                                 const Settings& settings, const Gpt2& model,
                                 DataParallelOptimizer& optimizer,
                                 TokenFile& tokens, int64_t step) {
  const int64_t batch_index = step * group.size() + group.rank();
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
        step + 1));
  }
  if (settings.clip > 0) {
    TANDEM_RETURN_IF_ERROR(optimizer.ClipGradientNorm(settings.clip).status());
  }
  TANDEM_RETURN_IF_ERROR(optimizer.Step());
  optimizer.ClearGrads();
  return mean;
}

// Trains `model` up to the last step, from the latest checkpoint if there is
// one.
absl::StatusOr<Progress> Train(const ProcessGroup& group,
                               const Settings& settings, const Gpt2& model,
                               Inputs& inputs,
                               const CachingAllocator& allocator) {
  auto adamw = std::make_unique<autograd::AdamW>(
      model.parameters().variables(),
      autograd::AdamWOptions{.learning_rate = settings.learning_rate,
                             .weight_decay = settings.weight_decay});
  // Buckets in the group's memory would make a step 1% faster, and a rank's
  // resident size 10% larger.
  TANDEM_ASSIGN_OR_RETURN(
      const auto optimizer,
      DataParallelOptimizer::Create(
          group, std::move(adamw),
          {.shard = settings.shard, .reducer = {.allocator = allocator}}));

  Progress progress = {.tokens_checksum = inputs.tokens.checksum(),
                       .tokens_per_step = int64_t{group.size()} *
                                          settings.batch * settings.context};
  std::optional<CheckpointFolder> checkpoints;
  std::vector<autograd::ddp::TensorPart> state;
  if (!settings.checkpoint.empty()) {
    TANDEM_ASSIGN_OR_RETURN(checkpoints,
                            CheckpointFolder::Open(group, settings.checkpoint));
    TANDEM_ASSIGN_OR_RETURN(state, optimizer->state());
    TANDEM_ASSIGN_OR_RETURN(const auto latest,
                            checkpoints->RestoreLatest(state));
    if (latest) {
      TANDEM_RETURN_IF_ERROR(progress.Resume(*latest, group.rank() == 0));
    }
    if (progress.step() > inputs.steps) {
      return tandem::InvalidArgument(
          "the checkpoint is of step %d, after the last, %d", progress.step(),
          inputs.steps);
    }
  }

  if (progress.step() == inputs.steps && group.rank() == 0) {
    absl::PrintF("no steps are left; raise --steps or --epochs for more\n");
  }

  const auto backing_calls = [&] {
    return allocator.stats().backing_calls + group.memory_stats().backing_calls;
  };
  while (progress.step() < inputs.steps) {
    const size_t calls_before = backing_calls();
    const tandem::Stopwatch stopwatch;
    TANDEM_ASSIGN_OR_RETURN(const double loss,
                            TrainStep(group, settings, model, *optimizer,
                                      inputs.tokens, progress.step()));
    progress.losses.push_back(loss);
    progress.step_seconds.push_back(absl::ToDoubleSeconds(stopwatch.Elapsed()));
    progress.backing_calls.push_back(backing_calls() - calls_before);
    if (group.rank() == 0) progress.Print(inputs.steps);
    if (checkpoints && (progress.step() % settings.checkpoint_every == 0 ||
                        progress.step() == inputs.steps)) {
      TANDEM_RETURN_IF_ERROR(checkpoints->Save(state, progress.ToCheckpoint()));
    }
  }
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

// Runs one rank. Only rank 0 prints and writes the results, once the group is
// closed.
absl::Status RunRank(const ProcessGroup& group, const Settings& settings) {
  TANDEM_ASSIGN_OR_RETURN(
      Inputs inputs, Inputs::Open(settings, group.size(), group.rank() == 0));
  tandem::kernels::LimitThreads(group.cores_per_rank());
  // Results come from the allocator of their operands, so the whole step uses
  // this one.
  TANDEM_ASSIGN_OR_RETURN(const auto allocator,
                          CachingAllocator::Create(tandem::Device::Cpu()));
  TANDEM_ASSIGN_OR_RETURN(const Gpt2 model, inputs.folder.Load(allocator));
  TANDEM_ASSIGN_OR_RETURN(const Progress progress,
                          Train(group, settings, model, inputs, allocator));
  Report replicas;
  TANDEM_RETURN_IF_ERROR(
      replicas.Inspect(group, model.parameters().variables()));
  TANDEM_RETURN_IF_ERROR(group.Close());
  if (group.rank() != 0) return absl::OkStatus();

  if (!settings.output.empty()) {
    TANDEM_RETURN_IF_ERROR(inputs.folder.SaveAs(model, settings.output));
    absl::PrintF("saved the model in %s\n", settings.output);
  }
  TANDEM_RETURN_IF_ERROR(Report::WriteText(
      settings.report,
      progress.ToJson(replicas.replicas_identical, replicas.peak_rss_bytes)));
  if (!replicas.replicas_identical) {
    return tandem::DataLoss("the ranks' models have drifted apart");
  }
  return settings.sample > 0 ? PrintSample(settings, model, inputs)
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
                                 .prefix_output = false});
  }
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      tandem::c10d::InitProcessGroup(
          {.timeout = settings.timeout, .backend = backend}));
  absl::Status status =
      tandem::CatchExceptions([&] { return RunRank(group, settings); });
  if (!status.ok()) {
    group.Abort(tandem::MessageOf(status));  // Tells the peers why.
  }
  return status;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv, {.usage = "Fine-tunes a GPT-2 model on several ranks."},
      example::Main);
}
