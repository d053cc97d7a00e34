// Records in an absl::Status which ranks the error blames, so that code can act
// on it without parsing the message. Programs need only RanksAtFault. The other
// functions let a backend build such errors and send them to its peers.

#ifndef TANDEM_C10D_FAULT_H_
#define TANDEM_C10D_FAULT_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace tandem::c10d {

// Returns the ranks that `error` blames, in ascending order and as the error's
// group numbers them. Which ranks those are depends on the code:
//
//   Unavailable         those that died, or closed too soon
//   DeadlineExceeded    those that are stopped, cut off or have not arrived
//   Cancelled           the one that aborted
//   FailedPrecondition  the minority; all, if there is no majority
//
// The result is empty if the error blames no rank.
std::vector<int> RanksAtFault(const absl::Status& error);

// Returns whether `error`, which `own_rank` got, means that the ranks at fault
// are lost, so that the others should regroup. A rank is lost if it has died,
// is silent or has aborted the group. A rank's own abort is no loss.
bool IsLossOfARank(const absl::Status& error, int own_rank);

// Does the same for an error's code and ranks at fault. It does not allocate.
bool IsLossOfARank(absl::StatusCode code, absl::Span<const int> at_fault,
                   int own_rank);

// Returns `error` with `ranks`, in any order, as the ranks that it blames. They
// replace any that it blamed before.
absl::Status Blame(absl::Status error, std::vector<int> ranks);

// Merges `errors` into one that blames all their ranks and quotes the first few
// messages. There must be at least one, and all must have the same code.
absl::Status JoinFaults(absl::Span<const absl::Status> errors);

// Encodes `status` and the ranks that it blames as text for another process.
// What does not fit in `max_bytes`, which must be at least 64, is cut off.
std::string EncodeStatus(const absl::Status& status,
                         size_t max_bytes = 1 << 20);

// Returns the Status that EncodeStatus encoded, or DataLoss if `text` is
// damaged.
absl::Status DecodeStatus(std::string_view text);

// Returns text such as "rank 2" or "ranks 0, 3-7". `ranks` must be ascending.
std::string DescribeRanks(absl::Span<const int> ranks);

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FAULT_H_
