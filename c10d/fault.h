// Which ranks an error is about, for code that must act on it.

#ifndef TANDEM_C10D_FAULT_H_
#define TANDEM_C10D_FAULT_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace tandem::c10d {

// The ranks that `error` blames, ascending and as its group numbers them:
//   Unavailable         those that died, or closed too soon
//   DeadlineExceeded    those that are stopped, cut off or have not arrived
//   Cancelled           the one that aborted
//   FailedPrecondition  the minority; all, if there is no majority
// Empty if it blames no rank.
std::vector<int> RanksAtFault(const absl::Status& error);

// The rest is for backends.

// Sets the ranks that `error` blames.
absl::Status Blame(absl::Status error, std::vector<int> ranks);

// One error for several of the same code. There is at least one.
absl::Status JoinFaults(absl::Span<const absl::Status> errors);

// A Status with its ranks, as text for another process. What does not fit in
// `max_bytes`, which is at least 64, is cut off. Damaged text gives DataLoss.
std::string EncodeStatus(const absl::Status& status,
                         size_t max_bytes = 1 << 20);
absl::Status DecodeStatus(std::string_view text);

// As "rank 2" or "ranks 0, 3-7". `ranks` is ascending.
std::string DescribeRanks(absl::Span<const int> ranks);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FAULT_H_
