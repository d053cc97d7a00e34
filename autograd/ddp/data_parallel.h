// docs/data-parallel.md is the manual.

#ifndef TANDEM_AUTOGRAD_DDP_DATA_PARALLEL_H_
#define TANDEM_AUTOGRAD_DDP_DATA_PARALLEL_H_

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ddp/reducer.h"  // IWYU pragma: export
#include "tandem/autograd/variable.h"
#include "tandem/c10d/process_group.h"

namespace tandem::autograd::ddp {

// Keeps the replicas of a model identical across the ranks of a group.
//
// While it lives, a Backward that reaches any of its parameters is a step: it
// returns with each one's grad() averaged over the ranks. A parameter that the
// pass did not reach contributes what it had, or zeros; if no rank has a
// gradient for it, it still has none. Every rank runs equally many steps, one
// at a time, or calls Join. A pass that fails, or whose loss has, fails the
// group.
//
// Move-only and thread-compatible.
class [[nodiscard]] DataParallel {
  class State;

 public:
  // While one lives, passes that start only add to this rank's gradients. The
  // next step averages the sums.
  class [[nodiscard]] NoSyncScope {
   public:
    explicit NoSyncScope(const DataParallel& parallel);
    NoSyncScope(const NoSyncScope&) = delete;
    NoSyncScope& operator=(const NoSyncScope&) = delete;
    ~NoSyncScope();

   private:
    const std::shared_ptr<State> state_;
  };

  // A collective call. It checks that all ranks have parameters of the same
  // shapes and types, and gives them rank 0's values.
  static absl::StatusOr<DataParallel> Create(const c10d::ProcessGroup& group,
                                             Variables parameters,
                                             ReducerOptions options = {});

  DataParallel(DataParallel&&) = default;
  DataParallel& operator=(DataParallel&&) = default;

  NoSyncScope NoSync() const { return NoSyncScope(*this); }

  // A step with no pass: for a rank whose loss reaches no parameter, or to end
  // an accumulation.
  absl::Status Synchronize() const;

  // Every rank calls it when it has run out of inputs. Until all have, the
  // steps of the others average over those alone. Then all get the parameters,
  // and the tensors in `state`, of a rank that made the most steps. Give it the
  // optimizer's state. It clears the gradients.
  absl::Status Join(absl::Span<const Tensor> state = {}) const;

  const Reducer& reducer() const;

 private:
  explicit DataParallel(std::shared_ptr<State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_DATA_PARALLEL_H_
