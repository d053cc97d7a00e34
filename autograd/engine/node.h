// The autograd graph: nodes, the edges between them, and the gradients that
// flow along the edges. Nothing here knows of tensors, so any array type can be
// differentiated with it: see examples/own_arrays.
//
// "Operand" and "result" always refer to the forward operation. Its node
// receives the gradients of the results, and computes those of the operands.

#ifndef TANDEM_AUTOGRAD_ENGINE_NODE_H_
#define TANDEM_AUTOGRAD_ENGINE_NODE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/future.h"
#include "tandem/core/ref.h"

namespace tandem::autograd::engine {

class Node;
class Pass;

// The gradient of one value. The engine needs only to add two of them. A null
// Ref<Gradient> stands for zero.
//
// Several threads may share a gradient, so they may write it only if IsUnique()
// is true.
class Gradient : public RefCounted {
 public:
  // Returns this gradient plus `other`, computed on `stream`. Both are
  // gradients of the same value. An implementation may add in place to
  // whichever of the two IsUnique().
  virtual absl::StatusOr<Ref<Gradient>> Plus(Ref<Gradient> other,
                                             const Stream& stream) = 0;

  // Records that `stream`, which did not produce this gradient, will use its
  // memory.
  virtual void RecordStream(const Stream& /*stream*/) const {}

  // Returns whether any element is NaN, for Options::check_nan. The gradient is
  // ready on `stream`, and the call may wait for that stream.
  virtual absl::StatusOr<bool> HasNan(const Stream& /*stream*/) const {
    return false;
  }
};
using Gradients = std::vector<Ref<Gradient>>;

// Identifies a value in the graph by the node of the operation that made it,
// and by the value's index among that operation's results. If `node` is null,
// the value needs no gradient.
struct Edge {
  Ref<Node> node;
  int result = 0;
};
using Edges = absl::InlinedVector<Edge, 2>;

// One run of one node in one pass: the gradients that the node receives, and
// the slots for those that it computes. A Step is valid only during the call of
// Node::Apply, or of a hook, that receives it.
class Step {
 public:
  Pass& pass() const { return pass_; }

  // Returns the gradients of the node's results, which are ready on the node's
  // stream and may be moved from. At least one is not null, unless
  // Node::RunsWithoutGradient() is true.
  absl::Span<Ref<Gradient>> results() const { return results_; }

  // Returns the slots in which the node puts the gradients of its operands,
  // which must be ready on the node's stream. They start as null, and a slot
  // that is left null counts as zero.
  absl::Span<Ref<Gradient>> operands() { return absl::MakeSpan(operands_); }

  // Returns whether the pass needs the gradient of `operand`. If it does not,
  // the node can skip computing that gradient.
  bool Needs(size_t operand) const { return targets_[operand] != kNoTarget; }

  // Lets Apply return before the operands' gradients exist: the future
  // `operands` supplies them. The pass runs other nodes meanwhile. A pass that
  // fails does not wait for the future.
  void FinishLater(Future<Gradients> operands) {
    deferred_operands_ = std::move(operands);
  }

 private:
  friend class LocalPass;
  friend class Plan;

  // In `targets_`, marks an operand whose gradient is not needed.
  static constexpr uint32_t kNoTarget = UINT32_MAX;

  Step(Pass& pass, absl::Span<const uint32_t> targets)
      : pass_(pass), targets_(targets.data()), operands_(targets.size()) {}

  Pass& pass_;

  // For each operand, the index of the pass's task that receives its gradient.
  const uint32_t* targets_;

  absl::Span<Ref<Gradient>> results_;
  absl::InlinedVector<Ref<Gradient>, 4> operands_;
  std::optional<Future<Gradients>> deferred_operands_;  // From FinishLater.
};

// The backward step of one operation. Subclasses implement name and Apply.
//
// A node holds no state of any pass, so passes on several threads may share it
// if they set Options::keep_graph. A graph of any depth is freed in constant
// stack space.
class Node : public RefCounted {
 public:
  // A callback around Apply, on the thread that runs the node. An error or an
  // exception from a hook ends the pass.
  using Hook = std::function<absl::Status(Step&)>;

  enum class When {
    // The hook runs before Apply, and may replace Step::results().
    kBefore,
    // The hook runs after Apply, and may replace Step::operands().
    // Step::results() is empty by then.
    kAfter,
  };

  // Returns the operation's name, for error messages and ToGraphviz.
  virtual std::string_view name() const = 0;

  // Returns one edge for each operand. A node with no edges is a leaf.
  absl::Span<const Edge> edges() const { return edges_; }
  int num_results() const { return num_results_; }

  // Returns the stream of the forward operation, which the backward step uses
  // too.
  const Stream& stream() const { return stream_; }

  // Adds a hook and returns its id. Hooks run in the order in which they were
  // added. Thread-safe.
  int AddHook(When when, Hook hook);

  // Removes the hook with that id. A step that has already begun may still run
  // it. Thread-safe.
  void RemoveHook(int id);

 protected:
  explicit Node(Edges edges = {}, int num_results = 1, Stream stream = {})
      : num_results_(num_results),
        edges_(std::move(edges)),
        stream_(std::move(stream)) {}
  ~Node() override;

  // Computes step.operands() from step.results(). It may throw, and may run a
  // nested pass.
  virtual absl::Status Apply(Step& step) = 0;

  // Frees the values that the forward operation saved. A pass that does not
  // keep the graph has this called once no Apply is running. Later passes then
  // fail when they reach this node.
  virtual void ReleaseSaved() {}

  // Returns whether the node saved nothing, so that any number of passes can
  // run it without keep_graph. ReleaseSaved is never called on such a node.
  virtual bool IsReusable() const { return edges_.empty(); }

  // Returns whether Apply must be called even if every result's gradient is
  // null.
  virtual bool RunsWithoutGradient() const { return false; }

  // Returns the node's position in a fixed running order, or 0 if it has none.
  // Within a pass, the nodes that have a turn run one at a time, from the
  // highest turn to the lowest, whatever the shape of the graph. Nodes that
  // issue collectives need this, so that all ranks issue them in the same
  // order.
  //
  // Take the turn from NextTurn() when the node is constructed. Such nodes then
  // run in the reverse order of their construction.
  virtual uint64_t turn() const { return 0; }

  // Returns a number higher than any that it has returned in this process.
  static uint64_t NextTurn();

  // Is called on a leaf that Options::inputs would prune from a pass; an error
  // makes Pass::Create fail. A leaf that stands for a graph in another process
  // returns one, since the path to an input may continue there.
  virtual absl::Status CheckPrunable() const { return absl::OkStatus(); }

  // Is called on each leaf that `pass` intends to run, before any node runs,
  // and even if the pass has already failed. An error fails the pass.
  virtual absl::Status Expect(Pass& /*pass*/) { return absl::OkStatus(); }

 private:
  friend class LocalPass;
  friend class Plan;
  class Hooks;

  // Calls Apply, unless there is no gradient to apply it to. Unless `keep` is
  // set, it also refuses all later runs and arranges for ReleaseSaved.
  absl::Status Run(Step& step, bool has_gradient, bool keep);

  bool has_hooks() const {
    return hooks_.load(std::memory_order_acquire) != nullptr;
  }
  absl::Status RunHooks(When when, Step& step) const;

  // Deletes the node without recursing into the nodes that it holds.
  void Destroy() final;

  const int num_results_;
  const Edges edges_;
  const Stream stream_;
  std::atomic<Hooks*> hooks_ = nullptr;  // Made by the first AddHook.

  // The number of calls of Run in progress, plus the flag kConsumed (node.cc).
  std::atomic<uint32_t> run_state_ = 0;

  // The node's index in the plan that wrote it last. See Plan::TaskFinder.
  uint32_t task_index_ = 0;

  // Links the nodes that are waiting in Destroy to be deleted.
  Node* next_to_delete_ = nullptr;
};

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_NODE_H_
