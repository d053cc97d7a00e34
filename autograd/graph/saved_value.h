// The values that operations save for their backward steps, and the interface
// through which a Checkpoint takes them over.

#ifndef TANDEM_AUTOGRAD_GRAPH_SAVED_VALUE_H_
#define TANDEM_AUTOGRAD_GRAPH_SAVED_VALUE_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/autograd/engine/node.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::internal {

// One call of a checkpointed function. While it is the thread's
// mode.checkpoint, operations pass it the values that they would save, and keep
// only an index. checkpoint.cc has the implementations and describes the whole
// scheme.
class CheckpointCall : public RefCounted {
 public:
  // Registers a value that an operation would save, and returns its index.
  virtual uint32_t Save(const Tensor& value) = 0;

  // Returns the value that has `index`, recomputing it if necessary.
  virtual absl::StatusOr<Tensor> Take(uint32_t index) = 0;

  // Registers an operand, saved or not, that may legally be written later, so
  // that a write before the recomputation can be reported.
  virtual void Watch(const Tensor& value) = 0;

  // Returns a random key for an operation: `draw()` in a first call, and in a
  // second call the key that the same operation got in the first.
  virtual uint64_t RandomKey(absl::FunctionRef<uint64_t()> draw) = 0;

  // Returns whether this call is, or is nested in, a checkpoint's second call.
  virtual bool is_recomputing() const = 0;
};

// Passes `operand` to CheckpointCall::Watch, if a checkpointed function is
// running and `operand` is not guarded: a constant, a parameter or a view of
// one.
void WatchOperand(const Variable& operand);

// A value that a node keeps for its backward step, like PyTorch's
// SavedVariable. It holds the tensor and its version or, under a Checkpoint,
// only an index by which to recompute the tensor.
class SavedValue {
 public:
  // Saves nothing. Load then returns a Variable that carries an error.
  SavedValue() = default;

  // Saves a value that is not one of the node's results, with its history.
  static SavedValue Operand(const Variable& operand);

  // Saves the node's own result number `result`. Its history is left out, since
  // that would be a reference cycle through the node; Load restores it.
  static SavedValue Result(const Tensor& value, int result);

  // Returns the value with its history, or an error if it has been changed in
  // place. `node` is the node that saved it, and is used only for a Result.
  Variable Load(engine::Node* node) const;

 private:
  // If `checkpoint_` is set, this has no elements, and only an operand's
  // history.
  Variable value_;

  Ref<CheckpointCall> checkpoint_;

  // The index from CheckpointCall::Save if `checkpoint_` is set, or else the
  // storage's version when the value was saved.
  uint32_t version_or_index_ = 0;

  int result_ = -1;  // Negative for an Operand.
};

}  // namespace tandem::autograd::internal

#endif  // TANDEM_AUTOGRAD_GRAPH_SAVED_VALUE_H_
