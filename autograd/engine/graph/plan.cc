#include "tandem/autograd/engine/graph/plan.h"

#include <algorithm>
#include <atomic>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "tandem/core/status.h"

namespace tandem::autograd::engine {
namespace {

// Whether some thread is using the nodes' marks.
constinit std::atomic_flag marks_are_taken;

absl::Status CheckResult(const Edge& edge) {
  const Node& node = *edge.node;
  if (edge.result >= 0 && edge.result < node.num_results()) {
    return absl::OkStatus();
  }
  return InvalidArgument("an edge leads to result %d of %s, which has %d",
                         edge.result, node.name(), node.num_results());
}

}  // namespace

// Finds a node's task.
//
// A hash table misses the cache once for each node of a large graph. So the
// number goes in the node itself, where it is believed only if that task points
// back, and never needs clearing. One plan at a time can do that; another that
// is built meanwhile uses a table.
class Plan::Index {
 public:
  explicit Index(const std::vector<Task>& tasks)
      : tasks_(tasks),
        has_marks_(!marks_are_taken.test_and_set(std::memory_order_acquire)) {}
  Index(const Index&) = delete;
  Index& operator=(const Index&) = delete;
  ~Index() {
    if (has_marks_) marks_are_taken.clear(std::memory_order_release);
  }

  uint32_t Find(const Node* node) const {
    if (has_marks_) {
      const uint32_t mark = node->mark_;
      return mark < tasks_.size() && tasks_[mark].node == node ? mark : kNone;
    }
    const auto found = table_.find(node);
    return found == table_.end() ? kNone : found->second;
  }

  void Add(Node* node, uint32_t task) {
    (has_marks_ ? node->mark_ : table_[node]) = task;
  }

 private:
  const std::vector<Task>& tasks_;
  const bool has_marks_;
  absl::flat_hash_map<const Node*, uint32_t> table_;
};

absl::Status Plan::Build(absl::Span<const Edge> roots,
                         absl::Span<const Edge> inputs, bool run_inputs) {
  Index index(tasks_);
  for (const Edge& root : roots) TANDEM_RETURN_IF_ERROR(Follow(root, index));
  for (size_t task = 0; task < tasks_.size(); ++task) {
    tasks_[task].first_target = targets_.size();
    for (const Edge& edge : tasks_[task].node->edges()) {
      TANDEM_RETURN_IF_ERROR(Follow(edge, index));
    }
    if (std::max(targets_.size(), num_slots_) >= kNone) {
      return ResourceExhausted("the graph has 2^32 edges or results, or more");
    }
  }
  num_needed_ = tasks_.size();
  if (!inputs.empty()) {
    TANDEM_RETURN_IF_ERROR(KeepOnly(inputs, run_inputs, index));
  }
  ChainTurns();
  return absl::OkStatus();
}

// No edge leads to a newer node, so the chain closes no cycle.
void Plan::ChainTurns() {
  std::erase_if(with_turns_, [&](uint32_t task) { return !tasks_[task].runs; });
  std::ranges::sort(with_turns_, std::greater(),
                    [&](uint32_t task) { return tasks_[task].node->turn(); });
  for (size_t i = 1; i < with_turns_.size(); ++i) {
    tasks_[with_turns_[i - 1]].next_in_turn = with_turns_[i];
    ++tasks_[with_turns_[i]].awaited;
  }
}

absl::Status Plan::KeepOnly(absl::Span<const Edge> inputs, bool run_inputs,
                            const Index& index) {
  std::vector<bool> is_input(tasks_.size());
  for (const Edge& input : inputs) {
    if (input.node) TANDEM_RETURN_IF_ERROR(CheckResult(input));
    const uint32_t task = input.node ? index.Find(input.node.get()) : kNone;
    if (task != kNone) {
      is_input[task] = true;
      tasks_[task].is_captured = !run_inputs;
    }
    if (run_inputs) continue;
    captures_.push_back(task == kNone ? kNone
                                      : tasks_[task].first_slot + input.result);
  }
  for (const uint32_t leaf : leaves_) {
    if (!is_input[leaf]) {
      TANDEM_RETURN_IF_ERROR(tasks_[leaf].node->CheckPrunable());
    }
  }
  Prune(is_input, run_inputs);
  return absl::OkStatus();
}

absl::Status Plan::Follow(const Edge& edge, Index& index) {
  Node* const node = edge.node.get();
  if (node == nullptr) {
    targets_.push_back(kNone);
    return absl::OkStatus();
  }
  TANDEM_RETURN_IF_ERROR(CheckResult(edge));
  uint32_t task = index.Find(node);
  if (task == kNone) {
    task = tasks_.size();
    index.Add(node, task);
    tasks_.push_back({node, static_cast<uint32_t>(num_slots_)});
    num_slots_ += node->num_results();
    if (node->edges().empty()) leaves_.push_back(task);
    if (node->turn() != 0) with_turns_.push_back(task);
    if (!node->stream().is_cpu() &&
        std::ranges::find(streams_, node->stream()) == streams_.end()) {
      streams_.push_back(node->stream());
    }
  }
  ++tasks_[task].awaited;
  targets_.push_back(task);
  return absl::OkStatus();
}

// Whatever feeds a task that is needed runs, so its count stays right.
void Plan::Prune(const std::vector<bool>& is_input, bool run_inputs) {
  std::vector<uint32_t> feeders(tasks_.size());
  for (const Task& task : tasks_) {
    for (const uint32_t target : TargetsOf(task)) {
      if (target != kNone) ++feeders[target];
    }
  }
  std::vector<uint32_t> order;  // Each task comes after those that feed it.
  order.reserve(tasks_.size());
  for (uint32_t task = 0; task < tasks_.size(); ++task) {
    if (feeders[task] == 0) order.push_back(task);
  }
  for (size_t i = 0; i < order.size(); ++i) {
    for (const uint32_t target : TargetsOf(tasks_[order[i]])) {
      if (target != kNone && --feeders[target] == 0) order.push_back(target);
    }
  }

  const auto is_needed = [&](uint32_t task) {
    return task != kNone && (tasks_[task].runs || is_input[task]);
  };
  for (size_t i = order.size(); i-- > 0;) {
    Task& task = tasks_[order[i]];
    task.runs = (run_inputs && is_input[order[i]]) ||
                std::ranges::any_of(TargetsOf(task), is_needed);
    if (!is_needed(order[i])) --num_needed_;
  }
  for (uint32_t& target : targets_) {
    if (!is_needed(target)) target = kNone;
  }
  std::erase_if(leaves_, [&](uint32_t leaf) { return !tasks_[leaf].runs; });
}

}  // namespace tandem::autograd::engine
