#ifndef TANDEM_C10D_RENDEZVOUS_ATTEMPT_H_
#define TANDEM_C10D_RENDEZVOUS_ATTEMPT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/store/store.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d {

// The values that ranks have brought to a barrier, keyed by rank.
using ValuesByRank = std::map<int, std::string>;

// Returns how long a rank waits for a key before it asks the store again. It
// must ask again, because PyTorch's legacy server does not end a wait when
// CompareSet creates the key, and between two waits it checks for a death.
// Ranks other than 0 ask less often in a large group, so that the store's load
// does not grow with the group.
absl::Duration MaxWaitForKey(Placement placement);

// One rank's view of one attempt to form a group. All of the attempt's state is
// in the store, under a prefix that no other attempt has.
//
// An attempt is a series of barriers, numbered from 0. Each rank arrives at a
// barrier with a value, and then awaits the barrier's result, which is a
// Status:
//
//   pending --(the last rank arrives)-------> OK
//           --(any rank calls FailBarrier)--> that error
//
// The result is written with CompareSet, so the first one stands and all ranks
// see the same. The ranks' values are stored before an OK result is.
//
// A barrier costs each rank a constant number of requests to the store. It
// costs a constant number of bytes too, except for the last rank to arrive and
// for those that read the values.
//
// Thread-compatible.
class RendezvousAttempt {
 public:
  RendezvousAttempt(std::shared_ptr<Store> store, std::string prefix,
                    Placement placement)
      : store_(std::move(store)),
        prefix_(std::move(prefix)),
        placement_(placement) {}

  // Returns the full key for `name` within this attempt.
  std::string Key(std::string_view name) const {
    return prefix_ + std::string(name);
  }

  // Claims this rank with `claim`, which must be unique to the caller. Returns
  // the first claim that was made, which differs if another process got there
  // first.
  absl::StatusOr<std::string> ClaimRank(std::string_view claim);

  // Adds this rank and its `value` to `barrier`, without waiting for the
  // others. The last rank to arrive sets the result to OK, unless it already
  // has one. If the ranks bring no values, ReadValues must not be called.
  absl::Status Arrive(int barrier, std::optional<std::string_view> value);

  // Blocks until `barrier` has a result, and returns it as an encoded Status.
  // Meanwhile it calls `check` at intervals of MaxWaitForKey, and fails the
  // barrier with any error from that. At the deadline it fails the barrier with
  // an error that names the ranks which did not arrive.
  absl::StatusOr<std::string> Await(int barrier, Deadline deadline,
                                    absl::FunctionRef<absl::Status()> check);

  // Sets the result of `barrier` to `error`, unless it already has one. Returns
  // the result that stands, as an encoded Status.
  absl::StatusOr<std::string> FailBarrier(int barrier,
                                          const absl::Status& error);

  // Returns how many processes have arrived at `barrier` so far.
  absl::StatusOr<int64_t> CountArrivals(int barrier);

  // Returns the values of the ranks that have arrived at `barrier` so far.
  // Fails if none has.
  absl::StatusOr<ValuesByRank> ReadArrivals(int barrier);

  // Returns every rank's value, indexed by rank, as it was when the last rank
  // arrived. `barrier` must have succeeded.
  absl::StatusOr<std::vector<std::string>> ReadValues(int barrier);

  // Returns the first claim to `rank`. Fails if there is none.
  absl::StatusOr<std::string> ReadClaim(int rank) {
    return store_->Get(ClaimKey(rank), absl::ZeroDuration());
  }

  // Returns whether the store holds a claim to this rank.
  absl::StatusOr<bool> HasClaim() {
    return store_->Check({ClaimKey(placement_.rank)});
  }

  // Deletes the claim to this rank, ignoring errors.
  void DeleteClaim();

  // Deletes the keys of the first `barriers` barriers, ignoring errors.
  void DeleteBarriers(int barriers);

 private:
  std::string BarrierKey(int barrier, std::string_view part) const;
  std::string ClaimKey(int rank) const {
    return Key("rank/" + std::to_string(rank));
  }

  std::shared_ptr<Store> store_;
  std::string prefix_;
  Placement placement_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_ATTEMPT_H_
