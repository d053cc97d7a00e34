// The launchers' keys in the store:
//
//   tandem/launch/job                          the LaunchRecord
//   tandem/launch/GENERATION/heartbeat/NODE    a counter for each launcher
//   tandem/launch/GENERATION/member/NODE/N     a member key for each process

#ifndef TANDEM_C10D_LAUNCH_JOB_STORE_H_
#define TANDEM_C10D_LAUNCH_JOB_STORE_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/launch/launch_record.h"
#include "tandem/c10d/store/store.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d::launcher {

// Returns the store's record of the job, or nullopt if it has none.
absl::StatusOr<std::optional<LaunchRecord>> ReadRecord(Store& store);

// Writes `desired` if the store's record is still `expected`. Returns whether
// the record is now `desired`.
absl::StatusOr<bool> ReplaceRecord(Store& store,
                                   const std::optional<LaunchRecord>& expected,
                                   const LaunchRecord& desired);

// Returns the member key of process number `serial` of the node `node_id`.
std::string MemberKey(const LaunchRecord& record, const std::string& node_id,
                      int serial);

// Returns the values of those of `keys` that exist, by key.
absl::StatusOr<std::map<std::string, std::string>> ReadMemberKeys(
    Store& store, const std::set<std::string>& keys);

// Deletes the keys that the launchers of jobs before `record` have left.
absl::Status DeleteEarlierGenerations(Store& store, const LaunchRecord& record);

// Sends one launcher's heartbeats, and watches those of the others.
//
// Silence is measured on this host's clock, and only while the store answers:
// it starts again from zero after a gap between two calls of Observe.
//
// Thread-compatible.
class Heartbeats {
 public:
  // A node is lost after `timeout` of silence.
  Heartbeats(std::string own_id, absl::Duration timeout)
      : own_id_(std::move(own_id)), timeout_(timeout) {}

  // Returns how often to call Send and Observe.
  absl::Duration interval() const;

  absl::Status Send(Store& store, const LaunchRecord& record) const;

  // Reads the counters of the other active nodes of `record`.
  absl::Status Observe(Store& store, const LaunchRecord& record);

  // Returns whether `node` has been silent for the timeout.
  bool IsLost(const Node& node) const { return Silence(node) >= timeout_; }

  // Returns whether `node` has been silent for a fifth of the timeout. That is
  // enough for decisions which do no harm if the node is alive after all.
  bool IsSuspect(const Node& node) const {
    return Silence(node) >= timeout_ / 5;
  }

  // Returns whether `node` has sent a heartbeat since it was first observed, or
  // since ForgetHeartbeats.
  bool WasHeard(const Node& node) const;
  void ForgetHeartbeats();

  // Returns whether the timeout has passed with no heartbeat from another node
  // that has members.
  bool MembersAreSilent() const { return member_silence_ >= timeout_; }

 private:
  struct Peer {
    std::string counter;
    absl::Duration silence;
    bool heard = false;
  };

  absl::Duration Silence(const Node& node) const;

  const std::string own_id_;
  const absl::Duration timeout_;
  std::map<std::string, Peer> peers_;  // By node id.
  absl::Duration member_silence_;
  Stopwatch since_observed_;
};

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_JOB_STORE_H_
