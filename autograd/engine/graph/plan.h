#ifndef TANDEM_AUTOGRAD_ENGINE_GRAPH_PLAN_H_
#define TANDEM_AUTOGRAD_ENGINE_GRAPH_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/engine/node.h"

namespace tandem::autograd::engine {

// The part of a graph that some roots reach, flattened into arrays so that a
// pass can run it by index, with no hash lookups.
// - A task is one node, with what one pass needs to know of it. Tasks are
//   numbered in breadth-first order from the roots.
// - A slot is the index at which the pass sums the gradients of one result of
//   one node. The plan only numbers the slots; the pass holds their contents.
// - A target is the index of the task to which a root or an edge leads.
//
// A task is ready once its `dependencies` have counted down to zero. After
// Build, a task that is needed has one dependency for each root and edge that
// leads to it, and one more if another task precedes it by Node::turn. Pruning
// keeps the counts right, because every task with an edge to a needed task
// runs.
//
// The plan does not own the nodes. The caller keeps the roots alive, and they
// keep every other node alive.
//
// Thread-compatible. Several threads may build plans of one graph at once.
class Plan {
 public:
  // Stands for no task, or for no slot.
  static constexpr uint32_t kNone = Step::kNoTarget;

  struct Task {
    Node* node;

    // The slot of the node's first result. Those of its other results follow.
    uint32_t first_slot;

    // The index in `targets_` of the node's first edge. Its other edges follow.
    uint32_t first_target = 0;

    // How many deliveries the task still waits for. The pass counts this down.
    uint32_t dependencies = 0;

    // The task with the next lower Node::turn. It depends on this task as if an
    // edge led to it.
    uint32_t next_in_turn = kNone;

    // Whether the node is to be run. False if it leads to none of the inputs,
    // unless it is itself an input and `run_inputs` is set.
    bool runs = true;

    // Whether the pass returns the gradient in one of this task's slots.
    bool is_captured = false;
  };

  // Walks the graph from `roots` and fills in the plan. Call it once. The other
  // arguments mean what they do in Options.
  absl::Status Build(absl::Span<const Edge> roots,
                     absl::Span<const Edge> inputs = {},
                     bool run_inputs = false, bool stop_at_inputs = false);

  std::vector<Task>& tasks() { return tasks_; }
  size_t num_slots() const { return num_slots_; }

  // Returns the number of tasks that were not pruned: those that run, and those
  // whose gradients are only captured.
  size_t num_needed() const { return num_needed_; }

  // Returns the task to which a root leads, or kNone if the root has no node or
  // its task was pruned.
  uint32_t TargetOfRoot(size_t root) const { return targets_[root]; }

  // Returns the task to which each edge of `task` leads, or kNone for an edge
  // that has no node or whose task was pruned.
  absl::Span<const uint32_t> TargetsOf(const Task& task) const {
    return {targets_.data() + task.first_target, task.node->edges().size()};
  }

  // Returns the tasks of the leaves that will run.
  const std::vector<uint32_t>& leaves() const { return leaves_; }

  // Returns the slot of each of the inputs, or kNone for an input that the
  // roots do not reach. Empty if `run_inputs` was set.
  const std::vector<uint32_t>& captures() const { return captures_; }

  // Returns the distinct streams of all the nodes, other than the CPU's.
  const std::vector<Stream>& streams() const { return streams_; }

 private:
  class TaskFinder;

  // Appends the target of `edge` and counts the edge as a dependency of that
  // task. Creates the task if this is the first edge to its node.
  absl::Status AddEdge(const Edge& edge, TaskFinder& finder);

  // Records which slots to capture, asks the leaves that are not among `inputs`
  // whether they may be pruned, and then prunes.
  absl::Status RestrictToInputs(absl::Span<const Edge> inputs, bool run_inputs,
                                const TaskFinder& finder);

  // Makes each task that has a Node::turn depend on the task with the next
  // higher turn.
  void ChainTurns();

  // Clears `runs` in the tasks that lead to no input, and cuts the edges to the
  // tasks that are not needed. `is_input` is indexed by task.
  void Prune(const std::vector<bool>& is_input, bool run_inputs);

  std::vector<Task> tasks_;
  std::vector<uint32_t> targets_;  // Of every root, then of every edge.
  std::vector<uint32_t> leaves_;
  std::vector<uint32_t> tasks_with_turns_;
  std::vector<uint32_t> captures_;
  std::vector<Stream> streams_;
  size_t num_slots_ = 0;
  size_t num_needed_ = 0;
};

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_GRAPH_PLAN_H_
