#ifndef TANDEM_C10D_LAUNCH_MEETING_H_
#define TANDEM_C10D_LAUNCH_MEETING_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/c10d/launch/job_store.h"
#include "tandem/c10d/launch/launch_record.h"
#include "tandem/c10d/store/store.h"

namespace tandem::c10d::launcher {

// Gets one launcher a place in the job on a store. What that takes depends on
// the store's record:
//
// - The job has not started. The launcher adds itself to the list of nodes. The
//   job starts with the first `node_count` of them that send a heartbeat after
//   the last arrival, so a launcher that died while it waited is left out.
// - The job is running. The launcher joins it as a late node if it replaces
//   ranks, and is refused otherwise.
// - The job is finishing or has failed. The launcher waits for it to end.
// - There is no job, or all its launchers have ended or are silent. The
//   launcher writes the record of a new generation.
//
// Thread-compatible.
class Meeting {
 public:
  // `self` gives the node's id, host and number of ranks. `heartbeats` must
  // outlive this object.
  Meeting(Node self, int node_count, bool may_join_late, Heartbeats& heartbeats)
      : self_(std::move(self)),
        node_count_(node_count),
        may_join_late_(may_join_late),
        heartbeats_(heartbeats) {}

  // Reads the record and takes the next step, without waiting for any other
  // launcher. Returns the record once the job has started and includes this
  // node, and nullopt until then. Returns FailedPrecondition if the launcher is
  // refused. After an error of the store, it may be called again.
  absl::StatusOr<std::optional<LaunchRecord>> Poll(Store& store);

  // Returns whether this node is on the list of a job that has not started.
  bool has_arrived() const { return has_arrived_; }

  // Returns what the last Poll was waiting for, for the error at a timeout.
  const std::string& obstacle() const { return obstacle_; }

 private:
  // Each returns what the record should become, which may be `record` itself.
  absl::StatusOr<LaunchRecord> ArriveBeforeStart(LaunchRecord record);
  absl::StatusOr<LaunchRecord> ArriveAfterStart(LaunchRecord record);

  // Returns the record of a new job that has only this node.
  LaunchRecord NewGeneration() const;

  // Adds this node to a running job. It takes the numbers of a node that has
  // gone and had as many ranks, or else the next unused ones.
  void JoinLate(LaunchRecord& record) const;

  absl::Status CheckNodeCount(const LaunchRecord& record,
                              const Node& other) const;

  const Node self_;
  const int node_count_;
  const bool may_join_late_;
  Heartbeats& heartbeats_;
  std::string last_arrival_;  // The id of the last node on the list.
  bool has_arrived_ = false;
  std::string obstacle_ = "the store does not answer";
};

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_MEETING_H_
