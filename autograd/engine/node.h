// The graph that the engine walks. It knows nothing of tensors, so any array
// type can be differentiated with it.

#ifndef TANDEM_AUTOGRAD_ENGINE_NODE_H_
#define TANDEM_AUTOGRAD_ENGINE_NODE_H_

#include <string_view>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/ref.h"

namespace tandem::autograd::engine {

class Node;
class Pass;

// A derivative, of which the engine knows only that two can be added. A null
// Ref<Gradient> stands for zero.
class Gradient : public RefCounted {
 public:
  // Returns this plus `other`, which came along the same edge. If IsUnique(),
  // it may add in place and return this object.
  virtual absl::StatusOr<Ref<Gradient>> Plus(const Gradient& other) = 0;
};

// Leads to the node that made a value, and says which of its results that was.
// With no node, the value needs no gradient.
struct Edge {
  Ref<Node> node;
  int result = 0;
};
using Edges = absl::InlinedVector<Edge, 2>;

// The backward step of one operation.
//
// A node holds no state of any pass, so passes on several threads may share it
// if they keep the graph. A graph of any depth is freed in constant stack.
class Node : public RefCounted {
 public:
  // For error messages.
  virtual std::string_view name() const = 0;

  // One for each operand.
  absl::Span<const Edge> edges() const { return edges_; }
  int num_results() const { return num_results_; }

  // Turns the gradients of the results, at least one of which is not null, into
  // those of the operands. It may move from `results`. `operands` start as
  // null, and may stay so. It may throw, and may run a pass of its own.
  virtual absl::Status Apply(Pass& pass, absl::Span<Ref<Gradient>> results,
                             absl::Span<Ref<Gradient>> operands) = 0;

  // Frees what the forward step saved for Apply.
  virtual void ReleaseSaved() {}

 protected:
  explicit Node(Edges edges = {}, int num_results = 1)
      : edges_(std::move(edges)), num_results_(num_results) {}

 private:
  void Destroy() final;

  const Edges edges_;
  const int num_results_;
  Node* next_to_delete_ = nullptr;
};

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_NODE_H_
