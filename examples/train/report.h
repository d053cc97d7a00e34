#ifndef TANDEM_EXAMPLES_TRAIN_REPORT_H_
#define TANDEM_EXAMPLES_TRAIN_REPORT_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/autograd.h"
#include "tandem/c10d/c10d.h"

namespace example {

// What a training run has to say for itself.
struct Report {
  // Fails if Write could not create `path`, unless that is empty. Changes
  // nothing.
  static absl::Status CheckWritable(const std::string& path);

  // A collective call that fills in the last two fields.
  absl::Status Inspect(const tandem::c10d::ProcessGroup& group,
                       absl::Span<const tandem::autograd::Variable> parameters);

  // As JSON. With an empty path, these do nothing.
  absl::Status Write(const std::string& path) const;
  static absl::Status WriteText(const std::string& path,
                                const std::string& text);

  std::vector<double> epoch_seconds;
  size_t backing_calls = 0;  // By the allocator, in the last epoch.
  double test_accuracy = 0;
  bool replicas_identical = false;
  int64_t peak_rss_bytes = 0;  // Of the largest rank.
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_TRAIN_REPORT_H_
