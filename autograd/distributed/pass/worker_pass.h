#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_PASS_WORKER_PASS_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_PASS_WORKER_PASS_H_

#include <memory>
#include <optional>
#include <set>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "tandem/autograd/distributed/context/context_state.h"

namespace tandem::autograd::distributed {

// One worker's share of one distributed backward pass. backward.cc describes
// the protocol. A worker pass goes through three states:
//
//   marking  AddRoots and Mark collect its roots: the sends that the loss
//            depends on and, on the leader, the outputs.
//   running  Run executes an ordinary engine pass from those roots. The
//            gradient of each send comes later, through OnGradient.
//   ended    status() is the outcome.
//
// Fail may come in any state. The engine pass is started exactly once, by Run
// or by an earlier Fail. As that pass's GradientSink, this object diverts the
// gradients of parameters into the context.
//
// Thread-safe. `mutex_` is not held while the engine runs.
class WorkerPass final : public GradientSink {
 public:
  WorkerPass(Id pass, std::shared_ptr<ContextState> context)
      : pass_id_(pass), context_(std::move(context)) {}

  Id pass_id() const { return pass_id_; }
  const std::shared_ptr<ContextState>& context() const { return context_; }

  // Adds `roots`, and walks the local graph from them. Returns the send ids of
  // the ReceiveNodes that no earlier walk reached. Fails if one of those was
  // received outside this context.
  absl::StatusOr<Ids> AddRoots(std::vector<engine::Root> roots);

  // Adds a root for each of this worker's `sends`, whose gradient OnGradient
  // will supply. Returns the newly reached send ids, as AddRoots does.
  absl::StatusOr<Ids> Mark(const Ids& sends);

  // Runs the engine pass on the calling thread. If Fail has started it on
  // another thread, waits for it to end instead.
  void Run(engine::Options options);

  // Sends the gradient of a received Variable, or nullopt for none, to the
  // worker that created `send`. The future is ready when that worker has it.
  Future<> SendGradient(Id send, const std::optional<Tensor>& gradient);

  // Handles kGradient: feeds `gradient` to the root of `send`. Ignores a send
  // that is not awaited.
  void OnGradient(Id send, std::optional<Tensor> gradient);

  // Records `error` unless there is an earlier one, and stops failure_token().
  // If the engine pass has not begun, runs it here so that its leaves are told.
  void Fail(const absl::Status& error);

  // Returns the first error so far, or OK.
  absl::Status status() const;

  // Returns whether the pass is waiting for this worker's own work, rather than
  // this worker for others. That is so if a gradient is unsent although all
  // that it depends on have arrived, or if the worker pass expects nothing more
  // from others and has not ended. Walks the graph.
  bool HoldsUpPass() const;

  // Returns a token that Fail stops. It ends the engine pass, and cancels the
  // leader's calls.
  std::stop_token failure_token() const { return failure_.get_token(); }

  // Records that this worker pass cannot end without `worker`.
  void DependOn(int worker);

  // Returns the workers whose loss must fail this worker pass: the leader, and
  // those given to DependOn.
  std::set<int> workers() const;

  // Adds a parameter's gradient to its sum in the context.
  absl::Status Add(Leaf& leaf, const Tensor& gradient, bool can_take) override;

 private:
  // A marked send whose gradient has not come.
  struct AwaitedGradient {
    engine::Edge edge;
    Promise<Ref<engine::Gradient>> promise;  // Feeds the root at `edge`.
  };

  // Creates the engine pass and runs it inside the context, unless another call
  // has begun to.
  void RunUnlessBegun(engine::Options options);

  const Id pass_id_;
  const std::shared_ptr<ContextState> context_;
  std::stop_source failure_;

  // Set when the engine pass has ended.
  Promise<> ended_;
  const Future<> has_ended_ = ended_.future();

  mutable Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool has_begun_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<int> workers_ ABSL_GUARDED_BY(mutex_) = {CreatorRank(pass_id_)};
  std::vector<engine::Root> roots_ ABSL_GUARDED_BY(mutex_);

  // The nodes that marking has visited.
  absl::flat_hash_set<const engine::Node*> reached_ ABSL_GUARDED_BY(mutex_);

  absl::flat_hash_map<Id, AwaitedGradient> awaited_gradients_
      ABSL_GUARDED_BY(mutex_);

  // The sends of the ReceiveNodes that were reached and have not run.
  absl::flat_hash_set<Id> unsent_gradients_ ABSL_GUARDED_BY(mutex_);

  // The futures that SendGradient has returned.
  std::vector<Future<>> deliveries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_PASS_WORKER_PASS_H_
