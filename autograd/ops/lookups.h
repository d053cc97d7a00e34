// What Embedding shares with the losses, which also select rows by index.

#ifndef TANDEM_AUTOGRAD_OPS_LOOKUPS_H_
#define TANDEM_AUTOGRAD_OPS_LOOKUPS_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd {

// Returns the rows of `table` that `indices` selects, as an operation called
// `name`. `indices` must be contiguous, in range, and never written again.
Variable TakeRows(const char* name, const Variable& table,
                  const Tensor& indices);

// The labels that count towards a loss, in two int64 vectors of one length.
struct CountedLabels {
  // Checks `labels` as the classes of the rows of `x`, which is [..., n], and
  // returns those that are not `ignored`. `what` begins the error for a wrong
  // shape, as in "the logits must be [..., classes]".
  static absl::StatusOr<CountedLabels> Of(const Tensor& labels, int64_t classes,
                                          std::optional<int64_t> ignored,
                                          const Tensor& x, const char* what);

  // Returns the rows of that `x` which count, as a matrix. Losses drop the
  // others before any arithmetic, since a gradient of zero would not cancel a
  // NaN that such a row makes.
  Variable RowsOf(const char* name, const Variable& x) const;

  Tensor rows;    // The index of each row whose label is not ignored.
  Tensor labels;  // The label of each of those rows.
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_LOOKUPS_H_
