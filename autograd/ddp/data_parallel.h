// Data-parallel training, like PyTorch's DistributedDataParallel. See
// docs/guides/data-parallel.md.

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
// While this object lives, a Backward that reaches any of its parameters is a
// step: it returns with each parameter's grad() averaged over the ranks. For a
// parameter that its pass did not reach, a rank contributes the gradient that
// it already had, or zeros. If no rank has a gradient for a parameter, it still
// has none afterwards.
//
// Every rank must run equally many steps, one at a time, or else call Join. A
// pass that fails, or whose loss carries an error, fails the group.
//
// Destroying it gives the buckets' memory back. Each grad() keeps its value, in
// the parameter's own kind of memory.
//
// Move-only and thread-compatible. It must not be destroyed while another
// thread runs a pass that reaches its parameters.
class [[nodiscard]] DataParallel {
  class State;

 public:
  // Accumulates gradients without communicating. A pass that starts while one
  // of these lives is not a step, and only adds to this rank's gradients. The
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

  // Checks that all ranks have `parameters` of the same shapes and types, and
  // overwrites them with rank 0's values. Every rank of `group` must call it.
  //
  // Besides trainable parameters, the list may hold buffers: frozen weights and
  // other constants, of any element type. It may hold a tied weight more than
  // once, or as several views. The ranks must agree on which entries are frozen
  // and which are tied.
  static absl::StatusOr<DataParallel> Create(const c10d::ProcessGroup& group,
                                             Variables parameters,
                                             ReducerOptions options = {});

  // Works like Create, but overwrites nothing. It is for replicas that are
  // already identical, as after Regroup: a broadcast that failed would leave
  // their values unspecified.
  static absl::StatusOr<DataParallel> CreateWithoutBroadcast(
      const c10d::ProcessGroup& group, const Variables& parameters,
      ReducerOptions options = {});

  DataParallel(DataParallel&&) = default;
  DataParallel& operator=(DataParallel&&) = default;

  NoSyncScope NoSync() const { return NoSyncScope(*this); }

  // Runs a step without a backward pass, which averages the gradients that the
  // ranks already have. Call it on a rank whose loss reaches no parameter, or
  // to end an accumulation under NoSync.
  absl::Status Synchronize() const;

  // Overwrites the buffers with those of rank `root`. No step does that, so
  // call it wherever buffers that change, such as running statistics, must be
  // equal again. Every rank must call it, between steps, and none may be in
  // Join.
  absl::Status BroadcastBuffers(int root = 0) const;

  // Lets ranks have unequal numbers of inputs. Every rank calls it when it has
  // run out, and it blocks until all have. Meanwhile the other ranks' steps
  // average over those ranks alone.
  //
  // At the end, every rank receives the parameters, the buffers and the tensors
  // in `state` of a rank that made the most steps. Pass Optimizer::state() as
  // `state`. The gradients are cleared.
  absl::Status Join(absl::Span<const Tensor> state = {}) const;

  // Returns the reducer that averages the gradients, as for inspecting its
  // buckets. It numbers only the trainable parameters, each once.
  const Reducer& reducer() const;

 private:
  explicit DataParallel(std::shared_ptr<State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_DATA_PARALLEL_H_
