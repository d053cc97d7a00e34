#ifndef TANDEM_AUTOGRAD_DDP_REPLICA_REPLICA_H_
#define TANDEM_AUTOGRAD_DDP_REPLICA_REPLICA_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::ddp {

// One rank's copy of a model: the list that DataParallel was given, sorted into
// what the ranks compare, average and broadcast.
struct Replica {
  // Sorts `variables`. `given_names` replace the names of the first few.
  //
  // Fails unless each is a parameter or a constant, and can be overwritten.
  static absl::StatusOr<Replica> Of(absl::Span<const Variable> variables,
                                    absl::Span<const std::string> given_names);

  // What the ranks compare, for each entry of the list. A role says whether the
  // entry is trainable or frozen, and which earlier entry it is tied to.
  std::vector<Tensor> values;
  std::vector<std::string> names;
  std::vector<std::string> roles;

  // The parameters whose gradients are averaged, each once, and their names.
  Variables trainable;
  std::vector<std::string> trainable_names;

  // What is broadcast: the memory of the parameters, and that of the constants.
  // No tensor is empty.
  std::vector<Tensor> weights;
  std::vector<Tensor> buffers;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REPLICA_REPLICA_H_
