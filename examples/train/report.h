#ifndef TANDEM_EXAMPLES_TRAIN_REPORT_H_
#define TANDEM_EXAMPLES_TRAIN_REPORT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "recovery.h"
#include "tandem/autograd/autograd.h"
#include "tandem/c10d/c10d.h"

namespace example {

// The results of a training run, which --report writes as JSON for tests and
// benchmarks to read.
struct Report {
  // Returns an error if Write could not create `path`, so that a run can fail
  // before it trains. An empty path is accepted. Leaves the file as it was.
  static absl::Status CheckWritable(const std::string& path);

  // Fills in `replicas_identical` and `peak_rss_bytes`. It runs collectives, so
  // every rank of `group` must call it.
  absl::Status Inspect(const tandem::c10d::ProcessGroup& group,
                       absl::Span<const tandem::autograd::Variable> parameters);

  // Writes the fields to `path` as JSON. Does nothing if `path` is empty.
  absl::Status Write(const std::string& path) const;

  // Writes `text` and a newline to `path`. Does nothing if `path` is empty.
  static absl::Status WriteText(const std::string& path,
                                const std::string& text);

  // The training time of each epoch.
  std::vector<double> epoch_seconds;
  // How often the caching allocator had to call the system in the last epoch.
  // It is 0 once the cache is warm.
  size_t backing_calls = 0;
  // The fraction of the test set that was classified correctly.
  double test_accuracy = 0;
  // Whether every rank's parameters have exactly the same bits.
  bool replicas_identical = false;
  // The peak resident memory of the rank that used the most.
  int64_t peak_rss_bytes = 0;
  // Only for a job that heals.
  std::optional<Recovery> recovery;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_TRAIN_REPORT_H_
