#ifndef TANDEM_AUTOGRAD_DDP_DATA_PARALLEL_H_
#define TANDEM_AUTOGRAD_DDP_DATA_PARALLEL_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/autograd/ddp/reducer.h"  // IWYU pragma: export
#include "tandem/autograd/variable.h"
#include "tandem/c10d/process_group.h"

namespace tandem::autograd::ddp {

// Keeps the replicas of a model identical across the ranks of a group.
//
// While it lives, a Backward that reaches any of its parameters returns with
// each one's grad() averaged over the ranks. A parameter that the pass did not
// reach contributes what it had, or zeros. Every rank runs equally many such
// passes, one at a time. If one fails after reaching a parameter, it fails the
// group.
//
// Move-only and thread-compatible.
class [[nodiscard]] DataParallel {
 public:
  // A collective call. It checks that all ranks have parameters of the same
  // shapes and types, and gives them rank 0's values.
  static absl::StatusOr<DataParallel> Create(
      const c10d::ProcessGroup& group, std::vector<Variable> parameters,
      const ReducerOptions& options = {});

  DataParallel(DataParallel&&) = default;
  DataParallel& operator=(DataParallel&&) = default;

 private:
  class State;

  explicit DataParallel(std::shared_ptr<State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_DATA_PARALLEL_H_
