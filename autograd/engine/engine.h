#ifndef TANDEM_AUTOGRAD_ENGINE_ENGINE_H_
#define TANDEM_AUTOGRAD_ENGINE_ENGINE_H_

#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/autograd/engine/node.h"  // IWYU pragma: export

namespace tandem::autograd::engine {

// Where a pass starts, and with what gradient.
struct Root {
  Edge edge;
  Ref<Gradient> gradient;
};

struct BackwardOptions {
  // Whether nodes keep their saved values, so that the graph can be run again.
  bool keep_graph = false;
};

// One backward pass, as its nodes see it. Its address identifies it while it
// runs.
class Pass {
 public:
  // Is given the pass's error so far. Its own error counts if there was none.
  using FinalCallback = absl::AnyInvocable<absl::Status(const absl::Status&)>;

  // Runs `callback` once, after the last node, even if the pass fails.
  virtual void AddFinalCallback(FinalCallback callback) = 0;

 protected:
  ~Pass() = default;
};

// Runs each node that `roots` reach, on the calling thread, after all the nodes
// that feed it. The order depends only on the shape of the graph. A node
// without edges runs as soon as it can, so that work on its gradient overlaps
// the rest.
//
// The first error or exception ends the pass, and is returned with its node's
// name. All state belongs to the call, so passes may nest and run side by side.
absl::Status RunBackward(absl::Span<const Root> roots,
                         const BackwardOptions& options = {});

}  // namespace tandem::autograd::engine

#endif  // TANDEM_AUTOGRAD_ENGINE_ENGINE_H_
