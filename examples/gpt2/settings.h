#ifndef TANDEM_EXAMPLES_GPT2_SETTINGS_H_
#define TANDEM_EXAMPLES_GPT2_SETTINGS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/examples/gpt2/model.h"
#include "tandem/examples/gpt2/tokens.h"

namespace example {

// The program's flags, which settings.cc describes.
struct Settings {
  // Fails if a flag is missing or out of range.
  static absl::StatusOr<Settings> FromFlags();

  // Returns the step at which the job ends. Fails if the model's context is too
  // short, or if there are too few tokens.
  absl::StatusOr<int64_t> CountSteps(const Config& config,
                                     const TokenFile& file,
                                     int64_t num_ranks) const;

  std::string model;
  std::string tokens;
  std::string output;
  std::string checkpoint;
  std::string report;
  std::string backend;
  absl::Duration timeout;
  int ranks;
  int replace;
  int steps;
  int epochs;
  int batch;
  int context;
  int checkpoint_every;
  int sample;
  double learning_rate;
  double weight_decay;
  double dropout;
  double clip;
  uint64_t seed;
  bool shard;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_GPT2_SETTINGS_H_
