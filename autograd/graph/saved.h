#ifndef TANDEM_AUTOGRAD_GRAPH_SAVED_H_
#define TANDEM_AUTOGRAD_GRAPH_SAVED_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "tandem/autograd/engine/node.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::internal {

// Stands in for the values that operations save while a Checkpoint runs.
class Keeper : public RefCounted {
 public:
  // Returns the value's number.
  virtual uint32_t Put(const Tensor& value) = 0;
  virtual absl::StatusOr<Tensor> Take(uint32_t number) = 0;

  // Is shown each operand, saved or not, that may be written later.
  virtual void Watch(const Tensor& value) = 0;

  virtual bool is_recomputing() const = 0;
};

// Shows a parameter or a constant to the Keeper, if there is one.
void WatchOperand(const Variable& operand);

// A value that a node keeps for its backward step.
class Saved {
 public:
  Saved() = default;

  static Saved Operand(const Variable& operand);

  // One of the node's own results. It is held without its history, which would
  // hold the node.
  static Saved Result(const Tensor& value, int result);

  // The value with its history, or an error if it has been changed. `node` is
  // the one whose result it may be.
  Variable Load(engine::Node* node) const;

 private:
  Variable value_;  // With a keeper it has only the history.
  Ref<Keeper> keeper_;
  uint32_t version_or_number_ = 0;
  int result_ = -1;
};

}  // namespace tandem::autograd::internal

#endif  // TANDEM_AUTOGRAD_GRAPH_SAVED_H_
