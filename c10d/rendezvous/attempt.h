#ifndef TANDEM_C10D_RENDEZVOUS_ATTEMPT_H_
#define TANDEM_C10D_RENDEZVOUS_ATTEMPT_H_

#include <cstdint>
#include <map>
#include <memory>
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

// What the ranks brought to a gate, by rank.
using Contributions = std::map<int, std::string>;

// One attempt to form a group, as keys under a prefix that no other attempt
// has.
//
// A round is a series of numbered gates. Each rank brings a value to a gate,
// and the last to arrive opens it. Any rank may instead
// shut it with an error. The first verdict stands, so all ranks see the same. A
// gate costs each rank a constant number of requests, and of bytes unless it
// reads the values.
//
// Thread-compatible.
class RendezvousAttempt {
 public:
  RendezvousAttempt(std::shared_ptr<Store> store, std::string prefix,
                    Placement placement)
      : store_(std::move(store)),
        prefix_(std::move(prefix)),
        placement_(placement) {}

  std::string Key(std::string_view name) const {
    return prefix_ + std::string(name);
  }

  // Claims this rank with a unique `ticket`. Returns the first ticket to do so.
  absl::StatusOr<std::string> Claim(std::string_view ticket);

  absl::Status Arrive(int gate, std::string_view value);

  // These return the verdict that stands, as an encoded Status. At the
  // deadline, Await shuts the gate and names the ranks that did not come. Until
  // then it calls `check` every half second, or less often in a large group,
  // and shuts the gate with any error from that.
  absl::StatusOr<std::string> Await(int gate, Deadline deadline,
                                    absl::FunctionRef<absl::Status()> check);
  absl::StatusOr<std::string> Shut(int gate, const absl::Status& error);

  absl::StatusOr<int64_t> CountArrivals(int gate);

  // What has been brought to a gate so far, and what had when it opened.
  absl::StatusOr<Contributions> ReadArrivals(int gate);
  absl::StatusOr<std::vector<std::string>> ReadValues(int gate);

  // Deletes this rank's claim, and the keys of the first `gates` gates.
  absl::StatusOr<bool> HasClaim() { return store_->Check({ClaimKey()}); }
  void DeleteClaim();
  void DeleteGates(int gates);

 private:
  std::string GateKey(int gate, std::string_view part) const;
  std::string ClaimKey() const {
    return Key("rank/" + std::to_string(placement_.rank));
  }

  std::shared_ptr<Store> store_;
  std::string prefix_;
  Placement placement_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_ATTEMPT_H_
