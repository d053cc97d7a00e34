#include "tandem/c10d/launch/meeting.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d::launcher {
namespace {

// Starts the job of `record` with `nodes`, and numbers them and their ranks.
void StartJob(LaunchRecord& record, std::vector<Node> nodes) {
  record.started = true;
  record.nodes = std::move(nodes);
  int index = 0;
  int rank = 0;
  for (Node& node : record.nodes) {
    node.index = index++;
    node.first_rank = rank;
    rank += node.ranks;
  }
}

}  // namespace

absl::StatusOr<std::optional<LaunchRecord>> Meeting::Poll(Store& store) {
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(std::optional<LaunchRecord> current,
                            ReadRecord(store));
    if (current && current->started && current->Find(self_.id) != nullptr) {
      return current;
    }
    LaunchRecord desired = NewGeneration();
    if (current) {
      TANDEM_RETURN_IF_ERROR(heartbeats_.Observe(store, *current));
      TANDEM_ASSIGN_OR_RETURN(desired, current->started
                                           ? ArriveAfterStart(*current)
                                           : ArriveBeforeStart(*current));
    }
    const bool is_listed = desired.Find(self_.id) != nullptr;
    if (is_listed) TANDEM_RETURN_IF_ERROR(heartbeats_.Send(store, desired));
    if (desired == current) {
      has_arrived_ = is_listed;
      return std::nullopt;
    }
    TANDEM_ASSIGN_OR_RETURN(const bool replaced,
                            ReplaceRecord(store, current, desired));
    if (replaced && desired.started && !current->started) {
      TANDEM_RETURN_IF_ERROR(DeleteEarlierGenerations(store, desired));
    }
  }
}

absl::StatusOr<LaunchRecord> Meeting::ArriveBeforeStart(LaunchRecord record) {
  // A launcher that is removed by mistake adds itself again.
  std::erase_if(record.nodes, [this](const Node& node) {
    return heartbeats_.IsSuspect(node);
  });
  if (record.nodes.empty()) return NewGeneration();
  if (record.node_count != node_count_) {
    for (const Node& node : record.nodes) {
      if (heartbeats_.WasHeard(node)) return CheckNodeCount(record, node);
    }
    obstacle_ = "launchers with another --nodes have been there";
    return record;
  }
  if (record.Find(self_.id) == nullptr) {
    record.nodes.push_back(self_);
    return record;
  }
  if (std::exchange(last_arrival_, record.nodes.back().id) !=
      record.nodes.back().id) {
    heartbeats_.ForgetHeartbeats();
  }

  std::vector<Node> alive;
  std::vector<std::string> hosts;
  for (const Node& node : record.nodes) {
    if (node.id != self_.id && !heartbeats_.WasHeard(node)) continue;
    alive.push_back(node);
    hosts.push_back(node.host);
  }
  if (std::ssize(alive) >= node_count_) {
    alive.resize(node_count_);
    StartJob(record, std::move(alive));
  } else {
    obstacle_ = absl::StrFormat("%d of %d launchers arrived (%s)", hosts.size(),
                                node_count_, absl::StrJoin(hosts, ", "));
  }
  return record;
}

absl::StatusOr<LaunchRecord> Meeting::ArriveAfterStart(LaunchRecord record) {
  bool has_ended = true;
  bool all_accounted_for = true;  // Each node was heard, or is suspect.
  const Node* running = nullptr;  // A live node that has members.
  for (const Node& node : record.nodes) {
    if (!node.is_active() || heartbeats_.IsLost(node)) continue;
    has_ended = false;
    if (heartbeats_.IsSuspect(node)) continue;
    if (!heartbeats_.WasHeard(node)) {
      all_accounted_for = false;
    } else if (node.state == NodeState::kHasMembers) {
      running = &node;
    }
  }
  if (has_ended) return NewGeneration();
  obstacle_ = "an earlier job on that store has not ended";
  if (running == nullptr || record.finishing || record.fatal_failure) {
    return record;
  }
  TANDEM_RETURN_IF_ERROR(CheckNodeCount(record, *running));
  if (!may_join_late_) {
    return FailedPrecondition(
        "the job on that store already has its %d node%s; give --replace to "
        "join it, or use another store for another job",
        node_count_, node_count_ == 1 ? "" : "s");
  }
  if (all_accounted_for) JoinLate(record);
  return record;
}

LaunchRecord Meeting::NewGeneration() const {
  return {
      .generation = UniqueId(), .node_count = node_count_, .nodes = {self_}};
}

void Meeting::JoinLate(LaunchRecord& record) const {
  Node self = self_;
  self.late = true;
  self.state = NodeState::kWaiting;
  std::set<int> taken;
  for (const Node& node : record.nodes) {
    if (node.is_active() && !heartbeats_.IsSuspect(node)) {
      taken.insert(node.index);
    }
    self.index = std::max(self.index, node.index + 1);
    self.first_rank = std::max(self.first_rank, node.first_rank + node.ranks);
  }
  // Search from the end, to find the latest node that had those numbers.
  const auto gone = std::find_if(
      record.nodes.rbegin(), record.nodes.rend(), [&](const Node& node) {
        return !taken.contains(node.index) && node.ranks == self.ranks;
      });
  if (gone != record.nodes.rend()) {
    if (gone->is_active()) record.MarkLost(*gone);
    self.index = gone->index;
    self.first_rank = gone->first_rank;
  }
  record.nodes.push_back(std::move(self));
}

absl::Status Meeting::CheckNodeCount(const LaunchRecord& record,
                                     const Node& other) const {
  if (record.node_count == node_count_) return absl::OkStatus();
  return FailedPrecondition(
      "this launcher has --nodes=%d, but the one on %s has --nodes=%d",
      node_count_, other.host, record.node_count);
}

}  // namespace tandem::c10d::launcher
