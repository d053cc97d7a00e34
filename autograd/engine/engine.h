// Backward passes over a graph of nodes. docs/autograd.md is the manual.

#ifndef TANDEM_AUTOGRAD_ENGINE_ENGINE_H_
#define TANDEM_AUTOGRAD_ENGINE_ENGINE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/engine/node.h"  // IWYU pragma: export
#include "tandem/core/future.h"

namespace tandem::autograd::engine {

// Where a pass starts, and with what gradient.
struct Root {
  Edge edge;
  Ref<Gradient> gradient;

  // In place of `gradient`: one that comes from outside while the pass runs. If
  // this fails, so does the pass.
  std::optional<Future<Ref<Gradient>>> later;
};

// What the maker of a pass tells nodes of its own kind. The maker owns it, and
// nodes on any thread may use it.
class Attachment {
 public:
  virtual ~Attachment() = default;
};

struct Options {
  // Whether nodes keep their saved values, so that the graph can be run again.
  bool keep_graph = false;

  // Asks the nodes to record how they compute gradients, for a further pass. It
  // implies keep_graph.
  bool create_graph = false;

  // If there are any, only nodes that lead to one are run. The pass then ends
  // in their gradients, in this order, which are null where none came.
  std::vector<Edge> inputs;

  // Runs the nodes of `inputs` too, and ends in no gradients.
  bool run_inputs = false;

  // The caller's. The roots' gradients are ready on it, and when the pass
  // succeeds it is ordered after every node. So are the leaves' streams.
  Stream stream;

  // Fails at the first node whose gradients hold a NaN.
  bool check_nan = false;

  // The engine does not look at it. It must last until the pass is final.
  Attachment* attachment = nullptr;
};

// One backward pass. It runs each node that its roots reach, after all the
// nodes that feed it.
//
// A node on a device runs on that device's worker thread, and the others one at
// a time on the thread or executor that runs the pass. A pass made inside a
// node treats all its nodes as the latter, so passes nest to any depth. With
// one thread and no futures, the order depends only on the shape of the graph.
// A leaf runs as soon as it can, so that work on its gradient overlaps the
// rest.
//
// The first error or exception ends the pass. No further node starts, and it is
// final once the nodes that were running have returned.
//
// Thread-safe. Any number of passes may run at once.
class Pass {
 public:
  // Is given the pass's error so far. Its own error counts if there was none.
  using FinalCallback = absl::AnyInvocable<absl::Status(const absl::Status&)>;

  // Finds what the pass will run. It holds the graph until it ends.
  static absl::StatusOr<std::shared_ptr<Pass>> Create(std::vector<Root> roots,
                                                      Options options = {});

  virtual ~Pass() = default;

  // Runs the pass on the calling thread, until it ends. Call this or Start,
  // once.
  virtual absl::StatusOr<Gradients> Run() = 0;

  // Runs it on a thread of its own, or on `executor`, which must outlive it. It
  // goes on if every handle is dropped.
  Future<Gradients> Start() { return Start(nullptr); }
  virtual Future<Gradients> Start(Executor* executor) = 0;

  // Ends it with `error`, unless it has ended or failed. If it was given an
  // executor and no node is running, its final callbacks run in this call.
  virtual void Fail(absl::Status error) = 0;
  void Cancel() { Fail(absl::CancelledError("the pass was cancelled")); }

  // Runs `callback` once, after the last node, even if the pass fails. If it
  // has ended, that is now.
  virtual void AddFinalCallback(FinalCallback callback) = 0;

  // The pass that this one is Run in, at whatever depth; or else this one.
  virtual Pass& outermost() = 0;

  // For nodes and final callbacks. Its inputs are gone.
  virtual const Options& options() const = 0;
};

// Creates a pass and runs it.
absl::StatusOr<Gradients> RunBackward(std::vector<Root> roots,
                                      Options options = {});

// The graph behind `roots`, in Graphviz's DOT language. Arrows go as gradients
// do.
std::string ToGraphviz(absl::Span<const Edge> roots);

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_ENGINE_H_
