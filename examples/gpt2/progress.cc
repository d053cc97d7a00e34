#include "tandem/examples/gpt2/progress.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "absl/time/time.h"
#include "nlohmann/json.hpp"
#include "tandem/core/status.h"

namespace example {

using Json = nlohmann::json;
using tandem::autograd::ddp::CheckpointInfo;

void Progress::Print(int64_t steps) const {
  const int64_t recent = std::min<int64_t>(std::ssize(step_seconds), 10);
  const double seconds =
      std::accumulate(step_seconds.end() - recent, step_seconds.end(), 0.0) /
      recent;
  const absl::Duration left = absl::Seconds(seconds * (steps - step()));
  absl::PrintF("step %d/%d: loss %.4f, %.0f tokens/s, %s left\n", step(), steps,
               losses.back(), tokens_per_step / seconds,
               step() == steps
                   ? "0s"
                   : absl::FormatDuration(absl::Ceil(left, absl::Seconds(1))));
  std::fflush(stdout);
}

std::map<std::string, std::string> Progress::ToMetadata() const {
  const Json json = {{"tokens_checksum", tokens_checksum},
                     {"tokens_per_step", tokens_per_step},
                     {"losses", losses}};
  return {{"gpt2", json.dump()}};
}

absl::Status Progress::Resume(const CheckpointInfo& info, bool prints) {
  // A sharded job that goes back to a checkpoint will time those steps again.
  const int64_t first_step = step() - std::ssize(step_seconds);
  const int64_t timed =
      info.step <= step() ? std::max<int64_t>(info.step - first_step, 0) : 0;
  step_seconds.resize(timed);
  backing_calls.resize(timed);
  Progress earlier;
  try {
    const Json json = Json::parse(info.metadata.at("gpt2"));
    json.at("tokens_checksum").get_to(earlier.tokens_checksum);
    json.at("tokens_per_step").get_to(earlier.tokens_per_step);
    json.at("losses").get_to(losses);
  } catch (const std::exception& error) {
    return tandem::DataLoss("the checkpoint is not this program's: %s",
                            error.what());
  }
  if (earlier.tokens_checksum != tokens_checksum) {
    return tandem::FailedPrecondition(
        "the checkpoint was made from other tokens; give --checkpoint a new "
        "folder");
  }
  if (!prints) return absl::OkStatus();
  absl::PrintF("resuming after step %d, with the weights of the checkpoint\n",
               step());
  if (earlier.tokens_per_step != tokens_per_step) {
    absl::PrintF(
        "warning: a step had %d tokens and now has %d, so the job goes on from "
        "another place in the text\n",
        earlier.tokens_per_step, tokens_per_step);
  }
  return absl::OkStatus();
}

std::string Progress::ToJson(const Report& report) const {
  const Json json = {{"losses", losses},
                     {"first_step", losses.size() - step_seconds.size()},
                     {"step_seconds", step_seconds},
                     {"backing_calls", backing_calls},
                     {"replicas_identical", report.replicas_identical},
                     {"peak_rss_bytes", report.peak_rss_bytes},
                     {"final_ranks", report.recovery->final_ranks},
                     {"recovery_seconds", report.recovery->recovery_seconds}};
  return json.dump(2);
}

}  // namespace example
