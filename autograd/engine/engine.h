// Runs backward passes over a graph of nodes (node.h). Code that works with
// Variables uses autograd/backward.h instead. See docs/guides/autograd.md.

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

// A value at which a pass starts, and the gradient of that value.
struct Root {
  Edge edge;
  Ref<Gradient> gradient;

  // If set, replaces `gradient` with one that arrives while the pass is
  // running. If the future fails, so does the pass.
  std::optional<Future<Ref<Gradient>>> later;
};

// A base class for data that the creator of a pass shares with its own kinds of
// node, which find it in Options::attachment. The creator owns the object, and
// nodes may use it on any thread.
class Attachment {
 public:
  virtual ~Attachment() = default;
};

struct Options {
  // Whether nodes keep their saved values, so that the graph can be run again.
  bool keep_graph = false;

  // Asks the nodes to record history while they compute gradients, so that a
  // further pass can differentiate those. It implies keep_graph.
  bool create_graph = false;

  // The values whose gradients are wanted. If there are any, only the nodes
  // that lead to one of them run, and the pass returns their gradients in this
  // order, with null for a value that no gradient reached.
  std::vector<Edge> inputs;

  // Runs the nodes of `inputs` too, instead of returning the gradients that
  // reach them. The pass then returns no gradients.
  bool run_inputs = false;

  // The caller's stream, on which the roots' gradients must be ready. When the
  // pass succeeds, this stream and those of the leaves are ordered after the
  // work of every node.
  Stream stream;

  // Fails the pass at the first node whose gradients hold a NaN.
  bool check_nan = false;

  // Data for the nodes, which the engine itself ignores. It must live until the
  // pass has ended.
  Attachment* attachment = nullptr;

  // Promises that no path leads from one of `inputs` to another, so that the
  // pass need not walk the graph beyond them.
  bool stop_at_inputs = false;
};

// One backward pass. It runs each node that its roots reach, once all the nodes
// that send that node a gradient have run.
//
// A node whose stream is on a device runs on that device's worker thread. The
// other nodes run one at a time on the thread or executor that runs the pass. A
// pass that is started inside a node runs all of its nodes in the second way,
// so passes can nest to any depth without waiting for a busy worker thread.
//
// With one thread and no futures, the order of the nodes depends only on the
// shape of the graph. A leaf runs as soon as it can, so that work on its
// gradient, such as an allreduce, overlaps the rest of the pass.
//
// The first error or exception ends the pass: no further node starts, and the
// caller gets the error once the nodes that were running have returned.
//
// Thread-safe. Any number of passes may run at once.
class Pass {
 public:
  // Receives the status of the pass so far. If that is OK, an error that the
  // callback returns becomes the error of the pass.
  using FinalCallback = absl::AnyInvocable<absl::Status(const absl::Status&)>;

  // Walks the graph from `roots` and returns a pass that has not started. The
  // pass keeps the graph alive until it ends.
  static absl::StatusOr<std::shared_ptr<Pass>> Create(std::vector<Root> roots,
                                                      Options options = {});

  virtual ~Pass() = default;

  // Runs the pass on the calling thread until it ends, and returns the
  // gradients of Options::inputs. Call either Run or Start, and only once.
  virtual absl::StatusOr<Gradients> Run() = 0;

  // Starts the pass on a thread of its own, or on `executor`, which must
  // outlive it. The pass continues even if every handle to it is dropped.
  Future<Gradients> Start() { return Start(nullptr); }
  virtual Future<Gradients> Start(Executor* executor) = 0;

  // Ends the pass with `error`, unless it has already ended or failed. If Start
  // was given an executor and no node is running, the final callbacks run
  // inside this call.
  virtual void Fail(absl::Status error) = 0;
  void Cancel() { Fail(absl::CancelledError("the pass was cancelled")); }

  // Runs `callback` once, after the last node, even if the pass fails. If the
  // pass has already ended, the callback runs inside this call.
  virtual void AddFinalCallback(FinalCallback callback) = 0;

  // Returns the top-level pass inside which Run was called on this one, at
  // whatever depth. Returns this pass if it is not nested.
  virtual Pass& outermost() = 0;

  // Returns the options, for nodes and final callbacks to read. Their `inputs`
  // have been emptied.
  virtual const Options& options() const = 0;
};

// Creates a pass and runs it on the calling thread.
absl::StatusOr<Gradients> RunBackward(std::vector<Root> roots,
                                      Options options = {});

// Returns the graph that `roots` reach, in Graphviz's DOT language. Arrows
// point in the direction in which gradients flow.
std::string ToGraphviz(absl::Span<const Edge> roots);

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_ENGINE_H_
