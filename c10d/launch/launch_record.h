// The state that the launchers of one job share. It is a single value in the
// store, which they change with CompareSet. Every change can be applied twice,
// so a launcher simply repeats one whose reply an outage has lost.

#ifndef TANDEM_C10D_LAUNCH_LAUNCH_RECORD_H_
#define TANDEM_C10D_LAUNCH_LAUNCH_RECORD_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::c10d::launcher {

// The failure of one rank, or of a whole node.
struct Failure {
  bool operator==(const Failure&) const = default;

  std::string node_id;
  // Text like "rank 3 (pid 71) on a.example was killed by SIGKILL".
  std::string description;
  int exit_code = 1;
  // Whether the cause is a signal or the loss of a node. An ordinary exit at
  // the same time is likely to be its consequence.
  bool killed = false;
  bool whole_node = false;
  // The rank's last lines of output, each with a newline.
  std::string last_lines;
};

enum class NodeState {
  kHasMembers,   // At least one of its processes is a member of the job.
  kWaiting,      // All its processes are waiting to be admitted.
  kEnded,        // All its processes have ended.
  kInterrupted,  // Its launcher was told to stop by a signal.
  kLost,         // Another launcher has seen its heartbeat stop.
};

// One launcher, and the ranks that it runs.
struct Node {
  bool operator==(const Node&) const = default;

  // Returns whether the launcher is expected to send heartbeats.
  bool is_active() const { return state <= NodeState::kWaiting; }

  std::string id;  // Random, and so different for each run of a launcher.
  std::string host;
  int ranks = 0;
  // The node's number, and the global rank of its local rank 0. A node that
  // replaces another has the same ones.
  int index = 0;
  int first_rank = 0;
  bool late = false;  // Whether it arrived after the job had started.
  NodeState state = NodeState::kHasMembers;
  // How many replacements it has started. A late node counts its processes
  // that the job has admitted instead, since a spare may never be needed.
  int replaced = 0;
};

// What a launcher tells the others about its own node.
struct NodeReport {
  bool operator==(const NodeReport&) const = default;

  NodeState state = NodeState::kHasMembers;
  int replaced = 0;
  bool finishing = false;
  // Each is set only if the launcher knew of no such failure at the time.
  std::optional<Failure> first_failure;
  std::optional<Failure> fatal_failure;
};

// A plain value.
struct LaunchRecord {
  bool operator==(const LaunchRecord&) const = default;

  // Decodes the result of Serialize. Returns DataLoss for any other text.
  static absl::StatusOr<LaunchRecord> Parse(std::string_view text);
  std::string Serialize() const;

  // Returns the node with this id, or null.
  const Node* Find(std::string_view id) const;

  // Returns the number of ranks with which the job started.
  int InitialSize() const;

  // Records what the launcher of the node `id` reports.
  void Apply(std::string_view id, const NodeReport& report);

  // Records that the launcher of `node`, one of `nodes`, has gone silent.
  void MarkLost(Node& node);

  // A random id, which tells this job from earlier ones on the same store.
  std::string generation;
  int node_count = 0;       // The launchers' --nodes.
  bool started = false;     // Whether that many have met.
  bool finishing = false;   // Whether some member has exited with code 0.
  std::vector<Node> nodes;  // In order of arrival.
  // Whether the store has lost this record, and with it the keys that the job
  // needs to admit a process. The launchers then write the record again.
  bool lost_by_store = false;
  std::optional<Failure> first_failure;  // Whether or not it was replaced.
  std::optional<Failure> fatal_failure;  // The one that stops the job.
};

// Returns text like "node 1 (ranks 4 to 7) on a.example".
std::string DescribeNode(const Node& node);

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_LAUNCH_RECORD_H_
