#ifndef TANDEM_EXAMPLES_GPT2_PROGRESS_H_
#define TANDEM_EXAMPLES_GPT2_PROGRESS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "examples/train/report.h"
#include "tandem/autograd/ddp/checkpoint_folder.h"

namespace example {

// How far a job has come: what it prints, what it reports, and what it keeps in
// a checkpoint besides tensors.
struct Progress {
  // Returns the number of steps that the job has made, which is the next one's
  // index.
  int64_t step() const { return std::ssize(losses); }

  // Prints a line for the last step, with the speed of the last few and the
  // time that is left until `steps`.
  void Print(int64_t steps) const;

  // Returns what a checkpoint keeps of it, and a process that joins gets.
  std::map<std::string, std::string> ToMetadata() const;

  // Takes the losses so far from a checkpoint, or from a live rank. Fails if
  // that was made from other tokens, and prints a warning if its steps had
  // another size.
  absl::Status Resume(const tandem::autograd::ddp::CheckpointInfo& info,
                      bool prints);

  // Returns the text for --report. `report` must have a `recovery`.
  std::string ToJson(const Report& report) const;

  uint32_t tokens_checksum = 0;
  int64_t tokens_per_step = 0;  // On all ranks together.

  // The mean loss over the ranks in each step, from the job's first on.
  std::vector<double> losses;

  // The time of each step of this run, and how often it took memory from the
  // system or returned it. A resumed run has fewer of these than losses.
  std::vector<double> step_seconds;
  std::vector<size_t> backing_calls;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_GPT2_PROGRESS_H_
