#include "tandem/autograd/engine/node.h"

namespace tandem::autograd::engine {
namespace {

thread_local Node* nodes_to_delete = nullptr;
thread_local bool deleting = false;

}  // namespace

// Deleting a node drops its edges and saved values, which may end other nodes.
// Those come back here and are only listed, for the outermost call's loop.
void Node::Destroy() {
  next_to_delete_ = std::exchange(nodes_to_delete, this);
  if (std::exchange(deleting, true)) return;
  while (nodes_to_delete != nullptr) {
    delete std::exchange(nodes_to_delete, nodes_to_delete->next_to_delete_);
  }
  deleting = false;
}

}  // namespace tandem::autograd::engine
