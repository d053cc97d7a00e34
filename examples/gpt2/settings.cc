#include "tandem/examples/gpt2/settings.h"

#include <algorithm>
#include <cstdlib>

#include "absl/flags/flag.h"
#include "tandem/core/status.h"

ABSL_FLAG(
    std::string, model, "",
    "A Hugging Face GPT-2 folder, with config.json and model.safetensors.");
ABSL_FLAG(std::string, tokens, "",
          "The training text, as little-endian uint16 ids with no header.");
ABSL_FLAG(std::string, output, "", "A folder to save the fine-tuned model in.");
ABSL_FLAG(
    int, ranks, 2,
    "How many processes to start. Under a launcher, this is one of its ranks "
    "instead.");
ABSL_FLAG(
    int, replace, 0,
    "How many lost ranks to replace, unless a launcher decides that. With "
    "--shard it needs --checkpoint.");
ABSL_FLAG(int, steps, -1,
          "The step to stop after. With -1, as many steps as --epochs has "
          "tokens for.");
ABSL_FLAG(int, epochs, 1, "How many times the tokens may be read.");
ABSL_FLAG(int, batch, 4, "Sequences in a step, on each rank.");
ABSL_FLAG(int, context, 128, "Tokens in a sequence.");
ABSL_FLAG(double, learning_rate, 5e-5,
          "AdamW's learning rate, which is constant.");
ABSL_FLAG(double, weight_decay, 0.01,
          "AdamW's weight decay, on every parameter.");
ABSL_FLAG(double, dropout, 0,
          "The probability of dropout, wherever GPT-2 has it.");
ABSL_FLAG(double, clip, 0,
          "The largest norm of the gradients, or 0 for no clipping.");
ABSL_FLAG(uint64_t, seed, 0, "Seeds the dropout and the sample.");
ABSL_FLAG(bool, shard, false,
          "Divide the gradients and the optimizer's state among the ranks.");
ABSL_FLAG(
    std::string, checkpoint, "",
    "A folder for checkpoints. If it has one, the job resumes from there.");
ABSL_FLAG(int, checkpoint_every, 50,
          "Steps between checkpoints. There is also one after the last step.");
ABSL_FLAG(int, sample, 40, "How many tokens to generate at the end.");
ABSL_FLAG(std::string, backend, "",
          "The process group's backend, such as tcp. By default "
          "TANDEM_BACKEND, or by where the ranks are.");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(10),
          "How long a rank waits for another, as in 30s.");
ABSL_FLAG(std::string, report, "", "A file to write the results to, as JSON.");

namespace example {
namespace {

using tandem::InvalidArgument;

// Returns the flag's path with a leading "~/" expanded, which a shell does not
// do after "--flag=".
std::string PathOf(const absl::Flag<std::string>& flag) {
  std::string path = absl::GetFlag(flag);
  const char* const home = std::getenv("HOME");
  if (home != nullptr && (path + "/").starts_with("~/")) {
    path.replace(0, 1, home);
  }
  return path;
}

}  // namespace

absl::StatusOr<Settings> Settings::FromFlags() {
  absl::Status status;
  // Returns the value of a numeric flag, and sets `status` if it is out of
  // range.
  const auto number = [&](const auto& flag, double least,
                          double most = INT32_MAX) {
    const auto value = absl::GetFlag(flag);
    if (!(value >= least && value <= most)) {
      status.Update(
          InvalidArgument("--%s must be from %.10g to %.10g, not %.10g",
                          flag.Name(), least, most, value));
    }
    return value;
  };
  Settings settings = {.model = PathOf(FLAGS_model),
                       .tokens = PathOf(FLAGS_tokens),
                       .output = PathOf(FLAGS_output),
                       .checkpoint = PathOf(FLAGS_checkpoint),
                       .report = PathOf(FLAGS_report),
                       .backend = absl::GetFlag(FLAGS_backend),
                       .timeout = absl::GetFlag(FLAGS_timeout),
                       .ranks = number(FLAGS_ranks, 1),
                       .replace = number(FLAGS_replace, 0),
                       .steps = number(FLAGS_steps, -1),
                       .epochs = number(FLAGS_epochs, 1, 1e6),
                       .batch = number(FLAGS_batch, 1),
                       .context = number(FLAGS_context, 1),
                       .checkpoint_every = number(FLAGS_checkpoint_every, 1),
                       .sample = number(FLAGS_sample, 0),
                       .learning_rate = number(FLAGS_learning_rate, 0),
                       .weight_decay = number(FLAGS_weight_decay, 0),
                       .dropout = number(FLAGS_dropout, 0, 1),
                       .clip = number(FLAGS_clip, 0),
                       .seed = absl::GetFlag(FLAGS_seed),
                       .shard = absl::GetFlag(FLAGS_shard)};
  TANDEM_RETURN_IF_ERROR(status);
  if (settings.shard && settings.replace > 0 && settings.checkpoint.empty()) {
    return InvalidArgument(
        "--replace with --shard needs --checkpoint, since a lost rank takes "
        "its "
        "shard with it");
  }
  if (!settings.model.empty() && !settings.tokens.empty()) return settings;
  return InvalidArgument(
      "--model and --tokens are required; examples/gpt2/finetune makes both "
      "from a text");
}

absl::StatusOr<int64_t> Settings::CountSteps(const Config& config,
                                             const TokenFile& file,
                                             int64_t num_ranks) const {
  if (context > config.positions) {
    return InvalidArgument(
        "--context is %d, and the model has only %d positions", context,
        config.positions);
  }
  const int64_t most = epochs *
                       std::max<int64_t>(file.CountSequences(context), 0) /
                       (num_ranks * batch);
  if (most > 0 && steps <= most) return steps < 0 ? most : steps;
  const int wanted = std::max(steps, 1);
  return InvalidArgument(
      "%s has too few tokens: %d, where %d step%s of %d ranks would take %.0f. "
      "Lower "
      "--steps, --batch or --context, or raise --epochs",
      tokens, file.size(), wanted, wanted == 1 ? "" : "s", num_ranks,
      1.0 * wanted * num_ranks * batch * context + 1);
}

}  // namespace example
