// The collectives by which the ranks of a new group bring each other up to
// date. Every rank of `group` must make each call.

#ifndef TANDEM_AUTOGRAD_DDP_ELASTIC_STATE_TRANSFER_H_
#define TANDEM_AUTOGRAD_DDP_ELASTIC_STATE_TRANSFER_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/process_group.h"

namespace tandem::autograd::ddp {

// Returns every rank's `number`, indexed by rank.
absl::StatusOr<std::vector<int64_t>> GatherNumbers(
    const c10d::ProcessGroup& group, int64_t number);

// Returns the `metadata` of rank `root`.
absl::StatusOr<std::map<std::string, std::string>> BroadcastMetadata(
    const c10d::ProcessGroup& group,
    const std::map<std::string, std::string>& metadata, int root);

// Returns FailedPrecondition on a rank whose `lines` differ from those of rank
// 0, and quotes the first difference. The other ranks are not told.
absl::Status CheckSameAsRankZero(const c10d::ProcessGroup& group,
                                 const std::vector<std::string>& lines);

// Copies `tensors` from the ranks in `sources`, which is ascending and not
// empty, to all the others. A failure never changes the tensors of a source.
absl::Status CopyFromSources(const c10d::ProcessGroup& group,
                             absl::Span<const int> sources,
                             absl::Span<const Tensor> tensors);

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_ELASTIC_STATE_TRANSFER_H_
