#ifndef TANDEM_AUTOGRAD_ENGINE_GRAPH_PLAN_H_
#define TANDEM_AUTOGRAD_ENGINE_GRAPH_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/engine/node.h"

namespace tandem::autograd::engine {

// A graph flattened into arrays, so that running it looks nothing up. The
// caller keeps the roots, and with them every node.
//
// Thread-compatible.
class Plan {
 public:
  static constexpr uint32_t kNone = Step::kNoTarget;

  // What a pass knows of a node.
  struct Task {
    Node* node;
    uint32_t first_slot;            // Each result has a slot for its gradient.
    uint32_t first_target = 0;      // Each edge has a target.
    uint32_t awaited = 0;           // Edges into it that have yet to deliver.
    uint32_t next_in_turn = kNone;  // It awaits this one as if by an edge.
    bool runs = true;
    bool is_captured = false;  // The pass ends in one of its slots.
  };

  // `inputs` and `run_inputs` are as in Options.
  absl::Status Build(absl::Span<const Edge> roots,
                     absl::Span<const Edge> inputs = {},
                     bool run_inputs = false);

  std::vector<Task>& tasks() { return tasks_; }
  size_t num_slots() const { return num_slots_; }

  // Those that were not pruned.
  size_t num_needed() const { return num_needed_; }

  // The task that each edge leads to; kNone if none does, or it was pruned.
  uint32_t TargetOfRoot(size_t root) const { return targets_[root]; }
  absl::Span<const uint32_t> TargetsOf(const Task& task) const {
    return {targets_.data() + task.first_target, task.node->edges().size()};
  }

  // The tasks of the leaves that run.
  const std::vector<uint32_t>& leaves() const { return leaves_; }

  // The slot of each input, or kNone.
  const std::vector<uint32_t>& captures() const { return captures_; }

  // Those of all its nodes, but for the CPU's.
  const std::vector<Stream>& streams() const { return streams_; }

 private:
  class Index;

  absl::Status Follow(const Edge& edge, Index& index);
  absl::Status KeepOnly(absl::Span<const Edge> inputs, bool run_inputs,
                        const Index& index);
  void ChainTurns();
  void Prune(const std::vector<bool>& is_input, bool run_inputs);

  std::vector<Task> tasks_;
  std::vector<uint32_t> targets_;  // Of each root, and then of each edge.
  std::vector<uint32_t> leaves_;
  std::vector<uint32_t> with_turns_;
  std::vector<uint32_t> captures_;
  std::vector<Stream> streams_;
  size_t num_slots_ = 0;
  size_t num_needed_ = 0;
};

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_GRAPH_PLAN_H_
