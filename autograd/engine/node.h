// The graph that the engine walks. It knows nothing of tensors, so any array
// type can be differentiated with it: see examples/own_arrays.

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

// A derivative, of which the engine needs only that two can be added. A null
// Ref<Gradient> stands for zero. Threads may share one, and only read it unless
// it IsUnique().
class Gradient : public RefCounted {
 public:
  // Returns this plus `other`, which came along the same edge, in the order of
  // `stream`. It may add in place to one that IsUnique().
  virtual absl::StatusOr<Ref<Gradient>> Plus(Ref<Gradient> other,
                                             const Stream& stream) = 0;

  // Says that `stream`, which did not make this, will use its memory.
  virtual void RecordStream(const Stream& /*stream*/) const {}

  // For Options::check_nan. It may wait for `stream`, on which this is ready.
  virtual absl::StatusOr<bool> HasNan(const Stream& /*stream*/) const {
    return false;
  }
};
using Gradients = std::vector<Ref<Gradient>>;

// Leads to the node that made a value, and says which of its results that was.
// With no node, the value needs no gradient.
struct Edge {
  Ref<Node> node;
  int result = 0;
};
using Edges = absl::InlinedVector<Edge, 2>;

// One run of a node in one pass. It is valid during the call that is given it.
class Step {
 public:
  Pass& pass() const { return pass_; }

  // The gradients of the node's results, ready on its stream. At least one is
  // not null, unless it RunsWithoutGradient. They may be moved from.
  absl::Span<Ref<Gradient>> results() const { return results_; }

  // Where the gradients of its operands go, in the order of its stream. They
  // start as null, and may stay so.
  absl::Span<Ref<Gradient>> operands() { return absl::MakeSpan(operands_); }

  // Whether the pass has a use for that operand's gradient.
  bool Needs(size_t operand) const { return targets_[operand] != kNoTarget; }

  // Lets Apply return now, and the operands' gradients come later. The pass
  // runs other nodes meanwhile, and does not wait for this if it fails.
  void FinishLater(Future<Gradients> operands) { later_ = std::move(operands); }

 private:
  friend class LocalPass;
  friend class Plan;

  static constexpr uint32_t kNoTarget = UINT32_MAX;

  Step(Pass& pass, absl::Span<const uint32_t> targets)
      : pass_(pass), targets_(targets.data()), operands_(targets.size()) {}

  Pass& pass_;
  const uint32_t* targets_;
  absl::Span<Ref<Gradient>> results_;
  absl::InlinedVector<Ref<Gradient>, 4> operands_;
  std::optional<Future<Gradients>> later_;
};

// The backward step of one operation.
//
// A node holds no state of any pass, so passes on several threads may share it
// if they keep the graph. A graph of any depth is freed in constant stack.
class Node : public RefCounted {
 public:
  // It runs on the node's thread. Its error or exception ends the pass.
  using Hook = std::function<absl::Status(Step&)>;
  enum class When {
    kBefore,  // It may replace the gradients of the results.
    kAfter,   // It may replace those of the operands. The results are gone.
  };

  // For errors and pictures.
  virtual std::string_view name() const = 0;

  // One for each operand. A node with none is a leaf.
  absl::Span<const Edge> edges() const { return edges_; }
  int num_results() const { return num_results_; }

  // That of the forward step.
  const Stream& stream() const { return stream_; }

  // Hooks run in the order of their adding. These are thread-safe; a hook that
  // has been removed may still be run by a step that had begun.
  int AddHook(When when, Hook hook);
  void RemoveHook(int id);

 protected:
  explicit Node(Edges edges = {}, int num_results = 1, Stream stream = {})
      : num_results_(num_results),
        edges_(std::move(edges)),
        stream_(std::move(stream)) {}
  ~Node() override;

  // Turns the gradients of the results into those of the operands. It may
  // throw, and may run a pass of its own.
  virtual absl::Status Apply(Step& step) = 0;

  // Frees what the forward step saved. A pass that does not keep the graph
  // calls it once no Apply is running, and later passes then fail here.
  virtual void ReleaseSaved() {}

  // Whether the node saved nothing, and so outlasts any pass.
  virtual bool IsReusable() const { return edges_.empty(); }

  // Whether Apply is called even if every result's gradient is null.
  virtual bool RunsWithoutGradient() const { return false; }

  // Nodes with a turn other than 0 run one after another, from the highest
  // down, whatever the shape of the graph. Take it from NextTurn() as the node
  // is made.
  virtual uint64_t turn() const { return 0; }
  static uint64_t NextTurn();

  // A leaf that stands for more of a graph elsewhere can refuse to be left out
  // of a pass for some inputs.
  virtual absl::Status CheckPrunable() const { return absl::OkStatus(); }

  // Tells a leaf, before any node runs, of a pass that means to run it. It
  // comes even if that pass has already failed.
  virtual absl::Status Expect(Pass& /*pass*/) { return absl::OkStatus(); }

 private:
  friend class LocalPass;
  friend class Plan;
  class Hooks;

  // Apply, and ReleaseSaved unless `keep`. With no gradient it only releases.
  absl::Status Run(Step& step, bool has_gradient, bool keep);

  bool has_hooks() const {
    return hooks_.load(std::memory_order_acquire) != nullptr;
  }
  absl::Status RunHooks(When when, Step& step) const;

  void Destroy() final;

  const int num_results_;
  const Edges edges_;
  const Stream stream_;
  std::atomic<Hooks*> hooks_ = nullptr;
  std::atomic<uint32_t> runs_ = 0;  // In progress, and a flag.
  uint32_t mark_ = 0;               // For Plan.
  Node* next_to_delete_ = nullptr;
};

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_NODE_H_
