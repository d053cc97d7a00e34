#include "tandem/autograd/engine/graph/plan.h"

#include <algorithm>
#include <atomic>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "tandem/core/status.h"

namespace tandem::autograd::engine {
namespace {

// Set while some thread's TaskFinder is using Node::task_index_.
constinit std::atomic_flag node_indices_are_in_use;

// Fails unless the node of `edge` has the result that the edge names.
absl::Status CheckResultIndex(const Edge& edge) {
  const Node& node = *edge.node;
  if (edge.result >= 0 && edge.result < node.num_results()) {
    return absl::OkStatus();
  }
  return InvalidArgument("an edge leads to result %d of %s, which has %d",
                         edge.result, node.name(), node.num_results());
}

}  // namespace

// Maps a node to the index of its task while a plan is being built.
//
// A hash table would miss the cache once for each node of a large graph. So the
// index is kept in the node itself, in Node::task_index_. It is trusted only if
// the task at that index points back to the node, so stale values never need
// clearing. Only one plan in the process can use that field at a time; a plan
// that is built meanwhile falls back on a hash table.
class Plan::TaskFinder {
 public:
  explicit TaskFinder(const std::vector<Task>& tasks)
      : tasks_(tasks),
        uses_node_indices_(
            !node_indices_are_in_use.test_and_set(std::memory_order_acquire)) {}
  TaskFinder(const TaskFinder&) = delete;
  TaskFinder& operator=(const TaskFinder&) = delete;
  ~TaskFinder() {
    if (uses_node_indices_) {
      node_indices_are_in_use.clear(std::memory_order_release);
    }
  }

  // Returns the task of `node`, or kNone if it has none.
  uint32_t Find(const Node* node) const {
    if (uses_node_indices_) {
      const uint32_t task = node->task_index_;
      return task < tasks_.size() && tasks_[task].node == node ? task : kNone;
    }
    const auto found = table_.find(node);
    return found == table_.end() ? kNone : found->second;
  }

  void Add(Node* node, uint32_t task) {
    (uses_node_indices_ ? node->task_index_ : table_[node]) = task;
  }

 private:
  const std::vector<Task>& tasks_;
  const bool uses_node_indices_;
  absl::flat_hash_map<const Node*, uint32_t> table_;
};

absl::Status Plan::Build(absl::Span<const Edge> roots,
                         absl::Span<const Edge> inputs, bool run_inputs,
                         bool stop_at_inputs) {
  TaskFinder finder(tasks_);
  for (const Edge& root : roots) TANDEM_RETURN_IF_ERROR(AddEdge(root, finder));
  // AddEdge appends to `tasks_`, which makes this a breadth-first search.
  for (size_t task = 0; task < tasks_.size(); ++task) {
    tasks_[task].first_target = targets_.size();
    const Node* const node = tasks_[task].node;
    const bool stops =
        stop_at_inputs && std::ranges::any_of(inputs, [&](const Edge& input) {
          return input.node.get() == node;
        });
    for (const Edge& edge : node->edges()) {
      TANDEM_RETURN_IF_ERROR(stops ? AddEdge({}, finder)
                                   : AddEdge(edge, finder));
    }
    if (std::max(targets_.size(), num_slots_) >= kNone) {
      return ResourceExhausted("the graph has 2^32 edges or results, or more");
    }
  }
  num_needed_ = tasks_.size();
  if (!inputs.empty()) {
    TANDEM_RETURN_IF_ERROR(RestrictToInputs(inputs, run_inputs, finder));
  }
  ChainTurns();
  return absl::OkStatus();
}

// The chain goes from newer nodes to older ones, as every edge does, so it
// cannot create a cycle.
void Plan::ChainTurns() {
  std::erase_if(tasks_with_turns_,
                [&](uint32_t task) { return !tasks_[task].runs; });
  std::ranges::sort(tasks_with_turns_, std::greater(),
                    [&](uint32_t task) { return tasks_[task].node->turn(); });
  for (size_t i = 1; i < tasks_with_turns_.size(); ++i) {
    tasks_[tasks_with_turns_[i - 1]].next_in_turn = tasks_with_turns_[i];
    ++tasks_[tasks_with_turns_[i]].dependencies;
  }
}

absl::Status Plan::RestrictToInputs(absl::Span<const Edge> inputs,
                                    bool run_inputs, const TaskFinder& finder) {
  std::vector<bool> is_input(tasks_.size());
  for (const Edge& input : inputs) {
    if (input.node) TANDEM_RETURN_IF_ERROR(CheckResultIndex(input));
    const uint32_t task = input.node ? finder.Find(input.node.get()) : kNone;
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

absl::Status Plan::AddEdge(const Edge& edge, TaskFinder& finder) {
  Node* const node = edge.node.get();
  if (node == nullptr) {
    targets_.push_back(kNone);
    return absl::OkStatus();
  }
  TANDEM_RETURN_IF_ERROR(CheckResultIndex(edge));
  uint32_t task = finder.Find(node);
  if (task == kNone) {
    task = tasks_.size();
    finder.Add(node, task);
    tasks_.push_back({node, static_cast<uint32_t>(num_slots_)});
    num_slots_ += node->num_results();
    if (node->edges().empty()) leaves_.push_back(task);
    if (node->turn() != 0) tasks_with_turns_.push_back(task);
    if (!node->stream().is_cpu() &&
        std::ranges::find(streams_, node->stream()) == streams_.end()) {
      streams_.push_back(node->stream());
    }
  }
  ++tasks_[task].dependencies;
  targets_.push_back(task);
  return absl::OkStatus();
}

void Plan::Prune(const std::vector<bool>& is_input, bool run_inputs) {
  // Sort the tasks topologically: in `order`, each comes after all the tasks
  // that have an edge to it.
  std::vector<uint32_t> incoming_edges(tasks_.size());
  for (const Task& task : tasks_) {
    for (const uint32_t target : TargetsOf(task)) {
      if (target != kNone) ++incoming_edges[target];
    }
  }
  std::vector<uint32_t> order;
  order.reserve(tasks_.size());
  for (uint32_t task = 0; task < tasks_.size(); ++task) {
    if (incoming_edges[task] == 0) order.push_back(task);
  }
  for (size_t i = 0; i < order.size(); ++i) {
    for (const uint32_t target : TargetsOf(tasks_[order[i]])) {
      if (target != kNone && --incoming_edges[target] == 0) {
        order.push_back(target);
      }
    }
  }

  // Going backwards, a task's targets are decided before the task itself.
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
